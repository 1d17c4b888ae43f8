"""Operands of any format as a call's arguments: their checks, and their way through a torch operator."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.checks import GradientError, check_shape, check_tensor
from tiletune.kernels.common.operators import constant
from tiletune.kernels.formats.fp8 import FP8
from tiletune.kernels.formats.mxfp4 import MXFP4
from tiletune.kernels.formats.operand import Operand, Quantised

_CLASSES: dict[str, type[Quantised]] = {"fp8": FP8, "mxfp4": MXFP4}


def check_any_format(
    name: str,
    value: Any,
    dtypes: Collection[torch.dtype],
    shape: tuple[int | None, ...],
    device: torch.device | None = None,
) -> None:
    """As `check_tensor`. `dtypes` are those of a plain tensor."""
    if not isinstance(value, Quantised):
        if isinstance(value, Tensor) and value.dtype == torch.float8_e4m3fn:
            raise InputError(f"{name} has dtype {value.dtype}: give it with its scales, as a tiletune.FP8")
        return check_tensor(name, value, dtypes, shape, device)
    require_frozen(**{name: value})
    check_tensor(name, value.values, (value.dtype,), device=device)
    check_tensor(f"{name}.scales", value.scales, (value.scales.dtype,), device=value.device)
    check_shape(name, value.shape, shape)


def require_frozen(**operands: Any) -> None:
    for name, x in operands.items():
        is_followed = isinstance(x, Quantised) and (x.values.requires_grad or x.scales.requires_grad)
        if is_followed and torch.is_grad_enabled():
            raise GradientError(
                f"{name} requires a gradient, but a quantised operand has none: "
                "make it from detached tensors, or make the call under torch.no_grad()"
            )


def check_rows_for(weights: str, value: Any, rows: str, dtype: torch.dtype) -> None:
    if isinstance(value, MXFP4) and dtype.itemsize != 2:
        raise InputError(f"{weights} is MXFP4, which takes rows of bf16 or f16, but {rows} has dtype {dtype}")


def beside_values(x: Operand) -> tuple[Tensor | None, str | None]:
    """The scales, and the rest as a text. With the stored values, that is what an operator takes."""
    if not isinstance(x, Quantised):
        return None, None
    kind = "fp8" if isinstance(x, FP8) else "mxfp4"
    return x.scales, " ".join([kind, *[f"{constant(number)}" for number in x.form]])


def joined(values: Any, scales: Tensor | None, text: str | None) -> Any:
    """The operand again. Values that were not saved stay None."""
    if values is None or scales is None or text is None:
        return values
    kind, *numbers = text.split()
    return _CLASSES[kind].of_parts(values, scales, tuple(map(int, numbers)))
