"""The epilogue in plain torch."""

import functools
from collections.abc import Callable

import torch
from torch.nn import functional

from tiletune.kernels.epilogue.arguments import Factor

TORCH_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def epilogue_reference(
    acc: torch.Tensor,
    alpha: Factor,
    beta: Factor,
    source: torch.Tensor | None,
    bias: torch.Tensor | None,
    activation: str | None,
) -> torch.Tensor:
    """Computed in f32, or in f64 where `acc` is, and not rounded."""
    x = acc.to(torch.promote_types(acc.dtype, torch.float32)) * float(alpha)
    if source is not None and float(beta) != 0:
        x = x + float(beta) * source.to(x.dtype)
    if bias is not None:
        x = x + bias.to(x.dtype)
    return TORCH_ACTIVATIONS[activation or "none"](x)
