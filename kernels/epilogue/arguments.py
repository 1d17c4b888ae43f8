"""Checks of the epilogue's arguments."""

from typing import Any

import torch

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.checks import FLOATS, check_tensor
from tiletune.kernels.epilogue.fields import ACTIVATIONS

Factor = float | torch.Tensor


def activation_name(activation: str | None) -> str:
    name = "none" if activation is None else activation
    if name not in ACTIVATIONS:
        raise InputError(
            f"activation must be None or one of {', '.join(ACTIVATIONS[1:])}, not {activation!r}"
        )
    return name


def check_factor(name: str, value: Any, groups: int, device: torch.device) -> None:
    """alpha or beta: a number, or a tensor with one element, or with one for each group."""
    if isinstance(value, torch.Tensor):
        check_tensor(name, value, FLOATS, device=device)
        if value.numel() != 1 and value.shape != (groups,):
            each = f", or one for each of the {groups} groups" if groups != 1 else ""
            raise InputError(f"{name} has shape {list(value.shape)}; it must have one element{each}")
    elif not isinstance(value, int | float):
        raise InputError(f"{name} must be a number or a tensor, not {type(value).__name__}")


def check_beta(beta: Factor, source: Any) -> None:
    if source is None and not isinstance(beta, torch.Tensor) and beta != 0:
        raise InputError(f"beta is {beta}, but there is no source for it to scale")


def output_dtype(out_dtype: Any, out: Any, first: torch.dtype) -> torch.dtype:
    dtype = out_dtype or (out.dtype if isinstance(out, torch.Tensor) and out.dtype in FLOATS else first)
    if dtype not in FLOATS:
        raise InputError(f"out_dtype must be {' or '.join(map(str, FLOATS))}, not {out_dtype!r}")
    return dtype
