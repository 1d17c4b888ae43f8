"""Argument checks. Each raises with the argument's name, before anything is launched."""

from collections.abc import Collection
from typing import Any

import torch
from torch.autograd import forward_ad

from tiletune.autotune.declare.runtime import INTERPRETING
from tiletune.autotune.values.errors import InputError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class GradientError(InputError, RuntimeError):
    """The kernels are forward only, and never drop a gradient in silence."""


def check_tensor(
    name: str,
    value: Any,
    dtypes: Collection[torch.dtype],
    shape: tuple[int | None, ...] | None = None,
    device: torch.device | None = None,
) -> None:
    """None in `shape` is any size. With no `device`, any that kernels can run on will do."""
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise InputError(f"{name} has dtype {value.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if shape is not None and (
        value.ndim != len(shape)
        or any(w is not None and w != got for w, got in zip(shape, value.shape, strict=True))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError(f"{name} has shape {list(value.shape)}; it must be [{wanted}]")
    if device is not None and value.device != device:
        raise InputError(f"{name} is on device {value.device}; it must be on {device}, like the first input")
    if device is None and not value.is_cuda and not (INTERPRETING and value.is_cpu):
        raise InputError(
            f"{name} is on device {value.device}; it must be on a GPU "
            "(to run on the CPU, set TRITON_INTERPRET=1 before Triton is imported)"
        )
    forbid_gradient(name, value)


def tangents_are_on() -> bool:
    """Whether forward-mode differentiation is under way, which `torch.no_grad()` does not stop."""
    return forward_ad._current_level >= 0


def forbid_gradient(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        return
    if tangents_are_on() and forward_ad.unpack_dual(value).tangent is not None:
        raise GradientError(f"{name} has a tangent, but tiletune's kernels have no forward-mode derivative")
    if value.requires_grad and torch.is_grad_enabled():
        raise GradientError(
            f"{name} requires a gradient, but tiletune's kernels are forward only: "
            "call them under torch.no_grad() or torch.inference_mode()"
        )


def check_writable(name: str, value: torch.Tensor) -> None:
    """Refuses an expanded tensor, in which several elements are one place in memory."""
    if (
        any(stride == 0 and size > 1 for size, stride in zip(value.shape, value.stride(), strict=True))
        and value.numel()
    ):
        raise InputError(f"{name} is written to, but some of its elements share memory (a stride is 0)")


def check_power_of_two(knob: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most or value & (value - 1):
        raise InputError(f"config: {knob} must be a power of two from {least} to {most}, not {value}")
