"""What the differentiable kernels share: when a gradient is asked for, and autocast."""

from typing import Any

import torch
from torch import Tensor

from tiletune.kernels.common.checks import FLOATS, GradientError
from tiletune.kernels.common.operators import check_operands

any_autocast = torch._C._is_any_autocast_enabled  # on any kind of device, and quick


def wants_gradient(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)


def autocast(**operands: Any) -> dict[str, Any]:
    """The operands as autocast gives them to torch's matmul. What it would not cast is left to the checks."""
    kind = next((x.device.type for x in operands.values() if isinstance(x, Tensor)), None)
    if kind not in ("cuda", "cpu") or not torch.is_autocast_enabled(kind):
        return operands
    with torch.no_grad():
        check_operands(**operands)  # a cast would read them
    dtype = torch.get_autocast_dtype(kind)
    return {
        name: x.to(dtype) if isinstance(x, Tensor) and x.dtype in FLOATS else x
        for name, x in operands.items()
    }


def readable(gradient: Tensor) -> Tensor:
    """The gradient of a result, which autograd and not the user has made."""
    if not torch.compiler.is_compiling() and torch._C._functorch.is_legacy_batchedtensor(gradient):
        raise GradientError("a batch of gradients is not supported: leave is_grads_batched and vectorize off")
    return gradient.resolve_neg()


def forbid_second_derivative(of: str) -> None:
    """Gradients are on inside a backward pass only under `create_graph`."""
    if torch.is_grad_enabled():
        raise GradientError(f"{of} has no second derivative: call backward without create_graph")
