"""An experts back end for Hugging Face `transformers`. Importing this module registers it.

import tiletune.integrations.transformers

model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="tiletune")
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, activations, modeling_utils
from transformers.integrations import finegrained_fp8, moe

from tiletune.integrations.checkpoints import preferring_ours
from tiletune.integrations.fp8_layers import weights_of
from tiletune.integrations.mxfp4_experts import BACK_END, Mxfp4Experts
from tiletune.kernels.common.checks import FLOATS, check_tensor
from tiletune.kernels.experts.api import experts
from tiletune.kernels.experts.combine import combine_operator
from tiletune.kernels.experts.layer import IDS
from tiletune.kernels.experts.schema import CLAMPED_SWIGLU
from tiletune.kernels.experts.sort import sort_operator
from tiletune.kernels.formats.operand import Operand
from tiletune.kernels.gemm.api import grouped_gemm

_GPT_OSS = "transformers.models.gpt_oss.modeling_gpt_oss"
_ACTIVATIONS: dict[object, str] = {
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    torch.nn.SiLU: "silu",
    torch.nn.functional.silu: "silu",
    torch.nn.ReLU: "relu",
}
# What turns the gate of the library's FP8 experts into another, where a module has it.
_FP8_GATE_SETTINGS = ("limit", "swiglu_limit", "swiglu_alpha", "gate_softcap", "up_softcap")


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The forward pass of a module that `transformers` decorates with `use_experts_implementation`."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    biases = (getattr(module, f"{first}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    up: Operand
    down: Operand
    if isinstance(module, finegrained_fp8.FP8Experts):
        x, up, down = hidden_states, weights_of(module, first), weights_of(module, "down_proj")
    else:
        up, down = getattr(module, first), module.down_proj
        # Under autocast, a norm may hand f32 to weights of half precision.
        x = hidden_states if hidden_states.dtype == up.dtype else hidden_states.to(up.dtype)
    if module.is_transposed:
        up, down = up.mT, down.mT
    if (gate := _known_gate(module)) is None:
        out = _step_by_step(module, x, (up, down), biases, top_k_index, top_k_weights)
    else:
        out = experts(
            x, up, down, top_k_index, top_k_weights, gate_up_bias=biases[0], down_bias=biases[1], **gate
        )
    return out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)


def _known_gate(module: Any) -> dict[str, Any] | None:
    """The arguments that make `experts` do what the module does between and after its GEMMs, if any do."""
    if getattr(module, "has_post_expert_norm", False) or "_apply_gate" in module.__dict__:
        return None
    own = type(module)._apply_gate
    is_usual_fp8 = own is finegrained_fp8.FP8Experts._apply_gate and all(
        getattr(module, name, None) is None for name in _FP8_GATE_SETTINGS
    )
    if not module.has_gate or own is moe._default_apply_gate or is_usual_fp8:
        activation = _ACTIVATIONS.get(type(module.act_fn)) or _ACTIVATIONS.get(module.act_fn)
        return None if activation is None else {"activation": activation}
    if own.__module__ == _GPT_OSS:
        return {
            "activation": CLAMPED_SWIGLU,
            "interleaved": True,
            "alpha": module.alpha,
            "limit": module.limit,
        }
    return None


def _step_by_step(
    module: Any,
    x: Tensor,
    matrices: tuple[Operand, Operand],
    biases: tuple[Tensor | None, Tensor | None],
    ids: Tensor,
    weights: Tensor,
) -> Tensor:
    """For a module with a gate, an activation or a norm of its own, whose code runs on the sorted rows."""
    with torch.no_grad():
        check_tensor("x", x, FLOATS, (None, None))
        check_tensor("ids", ids, IDS, (x.shape[0], None), x.device)
        check_tensor("weights", weights, FLOATS, tuple(ids.shape), x.device)
    offs, positions, slots, tokens = sort_operator(ids, matrices[0].shape[0])
    rows = grouped_gemm(x.index_select(0, tokens), matrices[0].mT, offs, bias=biases[0])
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows = grouped_gemm(rows, matrices[1].mT, offs, bias=biases[1])
    if getattr(module, "has_post_expert_norm", False):
        # Other devices' rows count as an expert's of this one, so that they index nothing out of bounds.
        rows = module._apply_post_expert_norm(rows, ids.flatten()[slots].clamp(0, len(offs) - 1))
        with torch.no_grad():
            check_tensor("the result of the experts' norm", rows, FLOATS, device=x.device)
    return combine_operator(rows, positions, weights, x.dtype)


@functools.cache
def _say_ignored(kind: str) -> None:
    logging.getLogger("tiletune").warning(
        'experts_implementation="%s" has no effect on %s, which transformers lets no back end replace',
        BACK_END,
        kind,
    )


def _then_look_for_ignored(method: Callable[..., None]) -> Callable[..., None]:
    """The library takes a back end's name for any model, but asks it only for classes that it decorates."""

    @functools.wraps(method)
    def wrapped(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        method(model, *args, **kwargs)
        asked = [*args, *kwargs.values()] or [model.config._experts_implementation]
        if BACK_END in (asked[0].values() if isinstance(asked[0], dict) else asked):
            for path, module in model.named_modules():
                is_asking = hasattr(module, "is_transposed") or isinstance(module, Mxfp4Experts)
                if path.rpartition(".")[2] == "experts" and not is_asking:
                    _say_ignored(type(model.get_submodule(path.rpartition(".")[0])).__name__)

    return wrapped


moe.ALL_EXPERTS_FUNCTIONS.register(BACK_END, experts_forward)
finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register(BACK_END, experts_forward)
modeling_utils.get_hf_quantizer = preferring_ours(modeling_utils.get_hf_quantizer)
for _method in ("post_init", "set_experts_implementation"):
    setattr(PreTrainedModel, _method, _then_look_for_ignored(getattr(PreTrainedModel, _method)))
