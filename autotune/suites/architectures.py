"""The GEMMs and the RoPE of each model family, as one device sees them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tiletune.autotune.suites.model_config import ModelConfig
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field


@dataclass(frozen=True)
class Operation:
    """A shape but for its token count: `count_field` is to be `per_token` times that."""

    name: str
    kernel: str
    fields: dict[str, Any]
    count_field: str = "m"
    per_token: int = 1


Operations = Iterator[Operation]


def llama(config: ModelConfig) -> Operations:
    if config.ep > 1:
        raise InputError(f"--ep {config.ep} splits experts, but model_type llama has none")
    yield from _attention(config, config.flag("attention_bias"))
    yield from _mlp(config, "mlp", config.over_tp("intermediate_size"), config.flag("mlp_bias"))
    yield _head(config)


def mixtral(config: ModelConfig) -> Operations:
    count = config.spelling("num_local_experts", "num_experts")
    yield from _experts(config, count, "intermediate_size")
    yield _linear("router", config.size(count), config.size("hidden_size"))
    yield from _attention(config, bias=False)
    yield _head(config)


def gpt_oss(config: ModelConfig) -> Operations:
    count = config.spelling("num_local_experts", "num_experts")
    yield from _experts(config, count, "intermediate_size", layout="nn", bias=True)
    yield _linear("router", config.size(count), config.size("hidden_size"), bias=True)
    yield from _attention(config, config.flag("attention_bias", True), config.size("head_dim", 64))
    yield _head(config)


def qwen3_moe(config: ModelConfig) -> Operations:
    count = config.spelling("num_experts", "num_local_experts")
    layers, step = config.size("num_hidden_layers"), config.size("decoder_sparse_step", 1)
    listed = config.settings.get("mlp_only_layers")
    dense = set(Field("mlp_only_layers", "ints").parse(listed) if listed else ())
    sparse_layers = layers // step - sum(layer < layers and (layer + 1) % step == 0 for layer in dense)
    if sparse_layers:
        yield from _experts(config, count, "moe_intermediate_size")
        yield _linear("router", config.size(count), config.size("hidden_size"))
    yield from _attention(config, config.flag("attention_bias"))
    if sparse_layers < layers:
        yield from _mlp(config, "mlp", config.over_tp("intermediate_size"))
    yield _head(config)


def deepseek_v3(config: ModelConfig) -> Operations:
    count = config.spelling("n_routed_experts", "num_local_experts")
    dense_layers = config.size("first_k_dense_replace", 3, minimum=0)
    if dense_layers < config.size("num_hidden_layers"):
        yield from _experts(config, count, "moe_intermediate_size")
        # This router widens its input and its weights first.
        yield _linear("router", config.size(count), config.size("hidden_size"), dtype="f32")
        if shared := config.size("n_shared_experts", 1, minimum=0):
            yield from _mlp(config, "shared", shared * config.over_tp("moe_intermediate_size"))
    yield from _latent_attention(config)
    if dense_layers:
        yield from _mlp(config, "mlp", config.over_tp("intermediate_size"))
    yield _head(config)


# By `model_type`.
ARCHITECTURES: dict[str, Callable[[ModelConfig], Operations]] = {
    family.__name__: family for family in (deepseek_v3, gpt_oss, llama, mixtral, qwen3_moe)
}


def _linear(name: str, n: int, k: int, bias: bool = False, **more: Any) -> Operation:
    return Operation(name, "gemm", {"n": n, "k": k, "layout": "nt", "bias": bias, **more})


def _rope(q_heads: int, kv_heads: int, head_dim: int, style: str) -> Operation:
    fields = {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim, "style": style}
    return Operation("rope", "rope", fields, count_field="tokens")


def _head(config: ModelConfig) -> Operation:
    return _linear("lm_head", config.over_tp("vocab_size"), config.size("hidden_size"))


def _mlp(config: ModelConfig, name: str, width: int, bias: bool = False) -> Operations:
    hidden = config.size("hidden_size")
    yield _linear(f"{name}_up", 2 * width, hidden, bias)
    yield _linear(f"{name}_down", hidden, width, bias)


def _experts(
    config: ModelConfig, count: str, width: str, layout: str = "nt", bias: bool = False
) -> Operations:
    """`--ep` divides the groups but not the rows: a call has a row for each choice of each of its tokens."""
    hidden, inner, top_k = (
        config.size("hidden_size"),
        config.over_tp(width),
        config.size("num_experts_per_tok"),
    )
    for name, n, k in (("experts_up", 2 * inner, hidden), ("experts_down", hidden, inner)):
        fields = {"groups": config.over_ep(count), "n": n, "k": k, "layout": layout, "bias": bias}
        yield Operation(name, "grouped_gemm", fields, per_token=top_k)


def _attention(config: ModelConfig, bias: bool, head_dim: int | None = None) -> Operations:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = head_dim or config.size("head_dim", hidden // heads)
    q_heads = config.over_tp("num_attention_heads")
    kv_heads = config.over_tp("num_key_value_heads", config.size("num_key_value_heads", heads))
    yield _linear("q_proj", q_heads * head_dim, hidden, bias)
    yield _linear("kv_proj", kv_heads * head_dim, hidden, bias)
    yield _linear("o_proj", hidden, q_heads * head_dim, bias)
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
