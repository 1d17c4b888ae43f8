"""What the quantised operands share. Their values, scales and format travel as one."""

import abc
from typing import Any, Self

import torch
from torch import Tensor

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.formats.fields import PLAIN, Format


class Quantised:
    """A matrix, or a stack of them, that is stored narrow. It has no gradient."""

    values: Tensor
    scales: Tensor

    @property
    @abc.abstractmethod
    def shape(self) -> torch.Size: ...

    @property
    @abc.abstractmethod
    def mT(self) -> Self:
        """The last two dimensions exchanged, with no copy."""

    @abc.abstractmethod
    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The values that it stands for, rounded once."""

    @property
    @abc.abstractmethod
    def format(self) -> Format:
        """With its blocks over the last two dimensions."""

    @property
    @abc.abstractmethod
    def is_transposed(self) -> bool:
        """Whether a column's elements lie together."""

    @property
    @abc.abstractmethod
    def form(self) -> tuple[int, ...]:
        """All but the two tensors, as `of_parts` takes it."""

    @classmethod
    @abc.abstractmethod
    def of_parts(cls, values: Tensor, scales: Tensor, form: tuple[int, ...]) -> Self:
        """From another's parts, which are neither checked nor repacked again."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    def data_ptr(self) -> int:
        return self.values.data_ptr()

    def to(self, device: torch.device | str | int) -> Self:
        if not isinstance(device, torch.device | str | int):  # a tensor would bring its dtype
            raise InputError(f"to() takes a device, not a {type(device).__name__}: to cast, use dequantize()")
        return self.of_parts(self.values.to(device), self.scales.to(device), self.form)

    def __getitem__(self, index: int | slice | list[int] | Tensor | None) -> Self:
        """Some matrices of a stack, or with None a stack of one."""
        index = torch.tensor(index) if isinstance(index, list) and index else index
        is_one_index = not isinstance(index, tuple) and index is not ... and getattr(index, "ndim", 1) < 2
        if index is not None and not (self.ndim > 2 and is_one_index):
            raise InputError(f"{self!r} can be indexed only by the first dimension of a stack")
        return self.of_parts(self.values[index], self.scales[index], self.form)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={list(self.shape)}, format={self.format}, device={self.device})"


Operand = Tensor | Quantised


def stored(x: Operand) -> Tensor:
    """The tensor that holds the elements."""
    return x.values if isinstance(x, Quantised) else x


def format_of(x: Operand) -> Format:
    return x.format if isinstance(x, Quantised) else PLAIN


def widened(x: Operand, dtype: torch.dtype) -> Tensor:
    return x.dequantize(dtype) if isinstance(x, Quantised) else x.to(dtype)


def is_transposed(x: Operand) -> bool:
    return x.is_transposed if isinstance(x, Quantised) else bool(x.stride(-2) < x.stride(-1))


def require_tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...], least_ndim: int = 0) -> None:
    """On any device: weights are often made on the CPU."""
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise InputError(f"{name} has dtype {value.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if value.ndim < least_ndim:
        raise InputError(
            f"{name} has shape {list(value.shape)}; it must have {least_ndim} dimensions or more"
        )


def working_dtype(dtype: Any) -> torch.dtype:
    """In which to dequantise to `dtype`."""
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1):
        raise InputError(f"dtype must be torch.float16, bfloat16, float32 or float64, not {dtype!r}")
    return torch.promote_types(dtype, torch.float32)


def require_scales(scales: Tensor, shapes: list[tuple[int, ...]], like: Tensor, of: str) -> None:
    if not any(scales.shape == shape for shape in shapes):
        raise InputError(f"scales has shape {list(scales.shape)}; for {of} it must be {list(shapes[0])}")
    if scales.device != like.device:
        raise InputError(f"scales is on device {scales.device}; it must be on {like.device}, like the values")
