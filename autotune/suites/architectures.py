"""The GEMMs and the RoPE of the model families that we know, as one device sees them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tiletune.autotune.suites.experts import ExpertLayer, expert_layer
from tiletune.autotune.suites.model_config import ModelConfig
from tiletune.autotune.suites.module_names import EXPERTS, SHARED_EXPERTS
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.fields import Field


@dataclass(frozen=True)
class Operation:
    """A shape but for its token count: `count_field` is to be `per_token` times that.

    `module` is the name by which a `quantization_config` knows its weights, if it may have them quantised.
    """

    name: str
    kernel: str
    fields: dict[str, Any]
    count_field: str = "m"
    per_token: int = 1
    module: str | None = None


Operations = Iterator[Operation]
# Any other dense row has its own name in `self_attn`. No server quantises a router or the head.
_MODULES = {
    "router": None,
    "lm_head": None,
    "mlp_up": "mlp.up_proj",
    "mlp_down": "mlp.down_proj",
    "shared_up": SHARED_EXPERTS,
    "shared_down": SHARED_EXPERTS,
    "kv_proj": "self_attn.k_proj",
    "kv_a_proj": "self_attn.kv_a_proj_with_mqa",
}


def llama(config: ModelConfig) -> Operations:
    yield from _attention(config, config.flag("attention_bias"))
    yield from _mlp(config, "mlp", config.over_tp("intermediate_size"), config.flag("mlp_bias"))
    yield _head(config)


def qwen2(config: ModelConfig) -> Operations:
    yield from _attention(config, bias=True, output_bias=False)
    yield from _mlp(config, "mlp", config.over_tp("intermediate_size"))
    yield _head(config)


def qwen3(config: ModelConfig) -> Operations:
    yield from _attention(config, config.flag("attention_bias"), config.size("head_dim", 128))
    yield from _mlp(config, "mlp", config.over_tp("intermediate_size"))
    yield _head(config)


def mixtral(config: ModelConfig) -> Operations:
    yield _router(config)
    yield from _attention(config, bias=False)
    yield _head(config)


def gpt_oss(config: ModelConfig) -> Operations:
    yield _router(config, bias=True)
    yield from _attention(config, config.flag("attention_bias", True), config.size("head_dim", 64))
    yield _head(config)


def qwen3_moe(config: ModelConfig) -> Operations:
    sparse_layers = _qwen_sparse_layers(config)
    if sparse_layers:
        yield _router(config)
    yield from _attention(config, config.flag("attention_bias"))
    if sparse_layers < config.size("num_hidden_layers"):
        yield from _mlp(config, "mlp", config.over_tp("intermediate_size"))
    yield _head(config)


def deepseek_v3(config: ModelConfig) -> Operations:
    sparse_layers = _deepseek_sparse_layers(config)
    if sparse_layers:
        yield _router(config, dtype="f32")  # it widens its input and its weights first
        if shared := config.size("n_shared_experts", 1, minimum=0):
            yield from _mlp(config, "shared", shared * config.over_tp("moe_intermediate_size"))
    yield from _latent_attention(config)
    if sparse_layers < config.size("num_hidden_layers"):
        yield from _mlp(config, "mlp", config.over_tp("intermediate_size"))
    yield _head(config)


def _qwen_sparse_layers(config: ModelConfig) -> int:
    layers, step = config.size("num_hidden_layers"), config.size("decoder_sparse_step", 1)
    listed = config.settings.get("mlp_only_layers")
    dense = set(Field("mlp_only_layers", "ints").parse(listed) if listed else ())
    return layers // step - sum(layer < layers and (layer + 1) % step == 0 for layer in dense)


def _deepseek_sparse_layers(config: ModelConfig) -> int:
    return max(config.size("num_hidden_layers") - config.size("first_k_dense_replace", 3, minimum=0), 0)


@dataclass(frozen=True)
class Family:
    """What a family's code settles and its files leave unsaid. All of these gate their experts."""

    dense: Callable[[ModelConfig], Operations]
    expert_width: str | None = None  # the field; None where there are no experts
    sparse_layers: Callable[[ModelConfig], int] | None = None  # where some layers may be dense
    expert_layout: str = "nt"
    expert_bias: bool = False
    expert_gate: str | None = None  # an activation that the family's code has in place of the file's

    def experts(self, config: ModelConfig) -> ExpertLayer | None:
        if self.expert_width is None or (self.sparse_layers and not self.sparse_layers(config)):
            return None
        config.size(self.expert_width)  # no other width may stand in for it
        return self.layer(config)

    def layer(self, config: ModelConfig) -> ExpertLayer:
        layer = expert_layer(config, gated=True)
        return replace(layer, bias=self.expert_bias, activation=self.expert_gate or layer.activation)


# By `model_type`.
FAMILIES = {
    "deepseek_v3": Family(deepseek_v3, "moe_intermediate_size", _deepseek_sparse_layers),
    "gpt_oss": Family(
        gpt_oss, "intermediate_size", expert_layout="nn", expert_bias=True, expert_gate="clamped_swiglu"
    ),
    "kimi_k2": Family(deepseek_v3, "moe_intermediate_size", _deepseek_sparse_layers),
    "llama": Family(llama),
    "mixtral": Family(mixtral, "intermediate_size"),
    "qwen2": Family(qwen2),
    "qwen3": Family(qwen3),
    "qwen3_moe": Family(qwen3_moe, "moe_intermediate_size", _qwen_sparse_layers),
}


def family_of(config: ModelConfig) -> Family | None:
    model_type = config.settings.get("model_type")
    return FAMILIES.get(model_type) if isinstance(model_type, str) else None


def expert_operations(layer: ExpertLayer, layout: str) -> Operations:
    """`--ep` divides the groups but not the rows: a call has a row for each choice of each of its tokens.

    The layer as a whole follows its GEMMs, unless only the model's own code can apply its activation.
    """
    sides = {"experts_up": (layer.up_width, layer.hidden), "experts_down": (layer.hidden, layer.width)}
    for name, (n, k) in sides.items():
        fields = {"groups": layer.experts, "n": n, "k": k, "layout": layout, "bias": layer.bias}
        yield Operation(name, "grouped_gemm", fields, per_token=layer.top_k, module=EXPERTS)
    activations = next(f.choices for f in builtin_schemas()["experts"].fields if f.name == "activation")
    if layer.activation in activations:
        whole = {
            name: getattr(layer, name)
            for name in ("experts", "top_k", "hidden", "width", "activation", "gated")
        }
        whole |= {"interleaved": layer.activation == "clamped_swiglu", "layout": layout, "bias": layer.bias}
        yield Operation("experts", "experts", whole, count_field="tokens", module=EXPERTS)


def _linear(name: str, n: int, k: int, bias: bool = False, **more: Any) -> Operation:
    fields = {"n": n, "k": k, "layout": "nt", "bias": bias, **more}
    return Operation(name, "gemm", fields, module=_MODULES.get(name, f"self_attn.{name}"))


def _rope(q_heads: int, kv_heads: int, head_dim: int, style: str) -> Operation:
    fields = {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim, "style": style}
    return Operation("rope", "rope", fields, count_field="tokens")


def _head(config: ModelConfig) -> Operation:
    vocabulary = config.size("vocab_size")
    if vocabulary % config.tp:  # the servers pad it
        vocabulary += -vocabulary % 64
    return _linear("lm_head", config.over_tp("vocab_size", vocabulary), config.size("hidden_size"))


def _mlp(config: ModelConfig, name: str, width: int, bias: bool = False) -> Operations:
    hidden = config.size("hidden_size")
    yield _linear(f"{name}_up", 2 * width, hidden, bias)
    yield _linear(f"{name}_down", hidden, width, bias)


def _router(config: ModelConfig, bias: bool = False, **more: Any) -> Operation:
    experts = expert_layer(config, gated=True).total_experts
    return _linear("router", experts, config.size("hidden_size"), bias, **more)


def _attention(
    config: ModelConfig, bias: bool, head_dim: int | None = None, output_bias: bool = True
) -> Operations:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = head_dim or config.size("head_dim", hidden // heads)
    q_heads, kv_heads = config.over_tp("num_attention_heads"), config.size("num_key_value_heads", heads)
    # With more devices than key-value heads, each device holds a copy of one.
    kv_heads = 1 if config.tp % kv_heads == 0 else config.over_tp("num_key_value_heads", kv_heads)
    yield _linear("q_proj", q_heads * head_dim, hidden, bias)
    yield _linear("kv_proj", kv_heads * head_dim, hidden, bias)
    yield _linear("o_proj", hidden, q_heads * head_dim, bias and output_bias)
    yield _rope(q_heads, kv_heads, head_dim, "half")


def _latent_attention(config: ModelConfig) -> Operations:
    """The projections down to the latents are whole on every device; only the heads are split."""
    hidden, heads = config.size("hidden_size"), config.over_tp("num_attention_heads")
    rotated, plain = config.size("qk_rope_head_dim"), config.size("qk_nope_head_dim")
    value, kv_rank = config.size("v_head_dim"), config.size("kv_lora_rank")
    bias = config.flag("attention_bias")
    if config.settings.get("q_lora_rank", "missing") is None:
        yield _linear("q_proj", heads * (plain + rotated), hidden)
    else:
        yield _linear("q_a_proj", config.size("q_lora_rank"), hidden, bias)
        yield _linear("q_b_proj", heads * (plain + rotated), config.size("q_lora_rank"))
    yield _linear("kv_a_proj", kv_rank + rotated, hidden, bias)
    yield _linear("kv_b_proj", heads * (plain + value), kv_rank)
    yield _linear("o_proj", hidden, heads * value, bias)
    yield _rope(heads, 1, rotated, "interleaved" if config.flag("rope_interleave", True) else "half")
