"""Argument checks. Each raises with the argument's name, before anything is launched."""

from collections.abc import Collection
from typing import Any

import torch
from torch.autograd import forward_ad

from tiletune.autotune.declare.runtime import INTERPRETING
from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.overlap import check_distinct_elements

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
# Subclasses that hand an operator real tensors, or that stand for them in a trace. Any other, a DTensor or a
# quantised weight for one, keeps values that mean something else to it than they would to a kernel.
_KNOWN_WRAPPERS = ("AsyncCollectiveTensor", "FakeTensor", "FunctionalTensor")


class GradientError(InputError, RuntimeError):
    """A derivative that a kernel does not have is never dropped in silence."""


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
    check_operand(name, value, device)
    if value.dtype not in dtypes:
        raise InputError(f"{name} has dtype {value.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if shape is not None:
        check_shape(name, value.shape, shape)
    if device is None and not value.is_cuda and not (INTERPRETING and value.is_cpu):
        raise InputError(
            f"{name} is on device {value.device}; it must be on a GPU "
            "(to run on the CPU, set TRITON_INTERPRET=1 before Triton is imported)"
        )


def check_shape(name: str, found: torch.Size, shape: tuple[int | None, ...]) -> None:
    if len(found) != len(shape) or any(
        w is not None and w != got for w, got in zip(shape, found, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError(f"{name} has shape {list(found)}; it must be [{wanted}]")


def check_operand(name: str, value: torch.Tensor, device: torch.device | None) -> None:
    """Refuses a tensor whose values are not what its address and strides lead to."""
    forbid_gradient(name, value)
    if torch._C._are_functorch_transforms_active():
        raise InputError(
            f"{name} is used under torch.vmap or another torch.func transform, which tiletune's kernels "
            "do not support: call them outside it, on the whole batch or on each item"
        )
    if _is_wrapper(value) and (kind := type(value).__name__) not in _KNOWN_WRAPPERS:
        remedy = "its to_local() or full_tensor()" if kind == "DTensor" else "a plain tensor of its values"
        raise InputError(f"{name} is a {kind}, which a kernel cannot read or write: pass {remedy}")
    if value.is_nested or value.layout != torch.strided:
        layout = "is nested" if value.is_nested else f"has layout {value.layout}"
        raise InputError(f"{name} {layout}; it must be a dense tensor")
    if device is not None and value.device != device:
        raise InputError(f"{name} is on device {value.device}; it must be on {device}, like the first input")
    if is_real(value):
        forbid_negated(name, value)
        if not has_memory(value) and value.numel() and not value.is_meta:
            raise InputError(f"{name} has no memory: its storage was freed, or never allocated")


def forbid_negated(name: str, value: torch.Tensor) -> None:
    """As `z.conj().imag` is. A real dtype has no lazy conjugate."""
    if value.is_neg():
        raise InputError(f"{name} is lazily negated, so its memory has the other sign: use resolve_neg()")


def has_memory(tensor: torch.Tensor) -> bool:
    """The storage of a zero tensor, or of a weight that FSDP has freed, starts at address 0."""
    return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize


def _is_wrapper(tensor: torch.Tensor) -> bool:
    kind = type(tensor)
    return kind not in PLAIN_TENSORS and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_real(tensor: torch.Tensor) -> bool:
    """What is not has no address yet. It reaches an operator, which checks the real tensor when it runs."""
    return not torch.compiler.is_dynamo_compiling() and not _is_wrapper(tensor)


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
            f"{name} requires a gradient, but this call is forward only: "
            "make it under torch.no_grad() or torch.inference_mode()"
        )


def check_writable(name: str, value: torch.Tensor) -> None:
    """Refuses a tensor in which several elements are one place in memory, as in an expanded one."""
    if is_real(value):
        check_distinct_elements(name, value)


def check_power_of_two(knob: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most or value & (value - 1):
        raise InputError(f"config: {knob} must be a power of two from {least} to {most}, not {value}")
