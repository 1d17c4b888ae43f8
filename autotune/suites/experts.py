"""The experts of any model, from the fields that `config.json` files use for them."""

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

from tiletune.autotune.suites.entry import blaming
from tiletune.autotune.suites.model_config import ModelConfig, share
from tiletune.autotune.suites.quantization import Quantization, quantization_of
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field

_COUNT = (
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "num_routed_experts",
    "moe_num_experts",
    "moe_num_primary_experts",
)
# Never `top_k`, which is sampling's.
_TOP_K = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "num_selected_experts",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
    "moe_num_active_primary_experts",
)
_WIDTH = (
    "moe_intermediate_size",
    "expert_intermediate_size",
    "expert_ffn_hidden_size",
    "moe_ffn_hidden_size",
)
_MLP_WIDTH = ("intermediate_size", "ffn_hidden_size")
# Some models project each token to a narrower width before the experts.
_LATENT = ("moe_latent_size", "moe_hidden_size", "routed_expert_hidden_size")
_SHARED = ("n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts")
_SHARED_WIDTH = (
    "shared_expert_intermediate_size",
    "shared_experts_intermediate_size",
    "shared_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "share_expert_dim",
    "share_expert_dims",
)
_ACTIVATION = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function", "ffn_act_fn")
_SWITCHES = ("enable_moe_block", "is_moe", "use_moe")
_LIKE_A_WIDTH = re.compile(
    r"(?!.*share)(.*_)?(moe|experts?)_(.*_)?(inter|intermediate|ffn|hidden|latent)_(size|dim)"
)
_ALIASES = {"swish": "silu", "swiglu": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_DECLARATION = re.compile(r"^@use_experts_implementation(\([^)]*\))?$", re.MULTILINE)
_MOST_MLPS = 4096


@dataclass(frozen=True)
class ExpertLayer:
    """One layer's routed experts, as one device holds them."""

    experts: int  # on this device
    total_experts: int  # that the router chooses among
    top_k: int
    hidden: int  # the width of the experts' input and output
    width: int  # of one expert on this device; the first GEMM makes twice that where it is gated
    gated: bool
    activation: str | None  # silu, gelu, gelu_tanh, relu2, ...; None where the file names none
    bias: bool
    shared_experts: int
    shared_width: int  # of each, not split
    dtype: str  # of the activations, and of the weights unless they are quantised
    quantization: Quantization | None

    @property
    def up_width(self) -> int:
        return 2 * self.width if self.gated else self.width


def read_experts(model: str | Path, tp: int = 1, ep: int = 1) -> ExpertLayer:
    """`model` is a `config.json`, its folder or a Hugging Face id."""
    config = ModelConfig.load(model, tp, ep)
    with blaming(config.source):
        return expert_layer(config)


def has_experts(config: ModelConfig) -> bool:
    switched_on = all(config.flag(name) for name in config.given(*_SWITCHES))
    return switched_on and config.size(config.spelling(*_COUNT), 0, minimum=0) > 0


def expert_layer(config: ModelConfig, gated: bool | None = None) -> ExpertLayer:
    """`gated` is for a caller that knows the model's family."""
    if not has_experts(config):
        raise InputError(f"the model has no experts: none of {', '.join(_COUNT[:3])} or their like gives any")
    count, top_k = config.spelling(*_COUNT), config.spelling(*_TOP_K)
    total, width = config.size(count), _width_field(config, count)
    if config.size(top_k) > total:
        raise InputError(f"{top_k} is {config.size(top_k)}, but {count} is only {total}")
    options = f"--tp {config.tp}" + (f" with --ep {config.ep}" if config.ep > 1 else "")
    shared_width = config.size(config.spelling(*_SHARED_WIDTH), 0, minimum=0)
    shared = config.size(config.spelling(*_SHARED), int(shared_width > 0), minimum=0)
    activation = _activation(config)
    return ExpertLayer(
        experts=share(count, total, f"--ep {config.ep}", config.ep),
        total_experts=total,
        top_k=config.size(top_k),
        hidden=config.size(config.spelling(*(config.given(*_LATENT) or ("hidden_size", "d_model")))),
        width=share(width, config.size(width), options, _slices(config.tp, config.ep)),
        gated=_is_gated(config, activation) if gated is None else gated,
        activation=activation,
        bias=config.flag((config.given("mlp_bias") or ["use_bias"])[0]),
        shared_experts=shared,
        shared_width=(shared_width or config.size(width)) if shared else 0,
        dtype=config.dtype(),
        quantization=quantization_of(config),
    )


def _slices(tp: int, ep: int) -> int:
    """Into how many parts each expert is cut. The larger option counts the devices, as in vLLM and SGLang."""
    if max(tp, ep) % min(tp, ep):
        raise InputError(f"one of --tp {tp} and --ep {ep} must divide the other: they split the same devices")
    return max(tp // ep, 1)


def _width_field(config: ModelConfig, count: str) -> str:
    """Experts with no width of their own have an MLP's, unless the file hints at another."""
    known = (*_WIDTH, *_LATENT)
    for name in config.given(*config.settings):
        if len(name) < 80 and name not in known and _LIKE_A_WIDTH.fullmatch(name):
            raise InputError(
                f"{name} may be a width of the experts: in a copy of the file, call it {_WIDTH[0]} if it is "
                f"their inner width or {_LATENT[0]} if it is their input's, or remove it"
            )
    if any(name in config.settings for name in _WIDTH) or not config.given(*_MLP_WIDTH):
        return config.spelling(*_WIDTH)
    if config.size(count) > _MOST_MLPS:
        raise InputError(
            f"{_WIDTH[0]} is missing, and {count} is too large for each expert to be a whole MLP"
        )
    return config.spelling(*_MLP_WIDTH)


def _activation(config: ModelConfig) -> str | None:
    for name in config.given(*_ACTIVATION):
        value = config.settings[name]
        spelt = Field(name, "str").parse(value.get("name") if isinstance(value, dict) else value)
        if spelt := spelt.strip().lower():
            return _ALIASES.get(spelt, spelt)
    return None


def _is_gated(config: ModelConfig, activation: str | None) -> bool:
    """Few files say so. SiLU and GELU come with a gate in models of experts, and squared ReLU without."""
    if config.given("gated_linear_unit"):
        return config.flag("gated_linear_unit")
    if activation == "relu2":
        return False
    if activation is not None and re.search("silu|gelu|glu", activation):
        return True
    if any("swiglu" in name for name in config.settings):
        return True
    if (declared := _library_gate(config.settings.get("model_type"))) is not None:
        return declared
    said = "is missing" if activation is None else f"is {activation!r}"
    raise InputError(
        f"hidden_act {said}, so the file does not say whether the experts have a gate: "
        'add "gated_linear_unit": true or false to a copy of it'
    )


def _library_gate(model_type: object) -> bool | None:
    """What an installed `transformers` declares of this model's experts. Importing it would take seconds."""
    library, name = importlib.util.find_spec("transformers"), str(model_type).removesuffix("_text")
    if library is None or library.origin is None or not name.isidentifier():
        return None
    try:
        code = (Path(library.origin).parent / "models" / name / f"modeling_{name}.py").read_text("utf-8")
    except OSError:
        return None
    declared = {"has_gate=False" not in arguments for arguments in _DECLARATION.findall(code)}
    return declared.pop() if len(declared) == 1 else None
