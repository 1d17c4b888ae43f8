"""An experts back end for Hugging Face `transformers`. Importing this module registers it.

import tiletune.integrations.transformers

model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="tiletune")
"""

from typing import Any

import torch
from transformers import activations
from transformers.integrations import moe

from tiletune.autotune.values.errors import InputError
from tiletune.integrations.experts.combine import combine, combine_operator
from tiletune.integrations.experts.dispatch import dispatch, dispatch_operator
from tiletune.integrations.experts.gate import CLAMPED_SWIGLU, gate, gate_operator
from tiletune.kernels.common.checks import FLOATS, check_tensor, forbid_gradient, tangents_are_on
from tiletune.kernels.common.operators import needs_operator
from tiletune.kernels.gemm.api import grouped_gemm

_IDS = (torch.int64, torch.int32)
_GPT_OSS = "transformers.models.gpt_oss.modeling_gpt_oss"
_ACTIVATIONS = {
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    torch.nn.SiLU: "silu",
    torch.nn.ReLU: "relu",
}


def experts_forward(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """The forward pass of a module that `transformers` decorates with `use_experts_implementation`."""
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    up = getattr(experts, first)
    _check(experts, up, hidden_states, top_k_index, top_k_weights)
    # Under autocast, a norm may hand f32 to weights of half precision.
    tokens = hidden_states if hidden_states.dtype == up.dtype else hidden_states.to(up.dtype)

    sort = dispatch_operator if needs_operator(tokens, top_k_index) else dispatch
    rows, offs, positions = sort(tokens, top_k_index, up.shape[0])
    rows = _project(experts, first, rows, offs)
    rows = _activate(experts, rows)
    rows = _project(experts, "down_proj", rows, offs)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, _expert_of_each_row(rows, offs))
        check_tensor("the result of the experts' norm", rows, FLOATS, device=offs.device)
    add_up = combine_operator if needs_operator(rows, positions, top_k_weights) else combine
    return add_up(rows, positions, top_k_weights, hidden_states.dtype)


def _check(
    experts: Any, up: torch.Tensor, tokens: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> None:
    if torch.is_grad_enabled() or tangents_are_on():
        for name, parameter in experts.named_parameters():
            forbid_gradient(f"the experts' {name}", parameter)
    check_tensor("hidden_states", tokens, FLOATS)
    device = tokens.device
    for weight in (up, experts.down_proj):
        check_tensor("the experts' weight", weight, FLOATS, device=device)
    check_tensor("top_k_index", ids, _IDS, device=device)
    check_tensor("top_k_weights", weights, FLOATS, device=device)
    if tokens.ndim != 2 or ids.ndim != 2 or ids.shape != weights.shape or ids.shape[0] != tokens.shape[0]:
        raise InputError(
            "hidden_states must be [tokens, hidden], and top_k_index and top_k_weights [tokens, top_k]; "
            f"they are {list(tokens.shape)}, {list(ids.shape)} and {list(weights.shape)}"
        )


def _project(experts: Any, name: str, rows: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    weight = getattr(experts, name)
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    return grouped_gemm(rows, weight if experts.is_transposed else weight.mT, offs, bias=bias)


def _activate(experts: Any, rows: torch.Tensor) -> torch.Tensor:
    """One kernel for the gates that are known here, and the model's own code for any other."""
    if not experts.has_gate:
        return experts.act_fn(rows)
    fused = gate_operator if needs_operator(rows) else gate
    own = None if "_apply_gate" in experts.__dict__ else type(experts)._apply_gate
    if own is moe._default_apply_gate and type(experts.act_fn) in _ACTIVATIONS:
        return fused(rows, _ACTIVATIONS[type(experts.act_fn)], 0.0, 0.0)
    if own is not None and own.__module__ == _GPT_OSS:
        return fused(rows, CLAMPED_SWIGLU, float(experts.alpha), float(experts.limit))
    return experts._apply_gate(rows)


def _expert_of_each_row(rows: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """Rows past the last offset count as the last expert's, so that they index nothing out of bounds."""
    index = torch.arange(rows.shape[0], dtype=offs.dtype, device=offs.device)
    return torch.searchsorted(offs[:-1], index, right=True)


moe.ALL_EXPERTS_FUNCTIONS.register("tiletune", experts_forward)
