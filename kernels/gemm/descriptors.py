"""TMA descriptors, made on the host."""

from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia import hopper
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from tiletune.autotune.values.records import Device
from tiletune.kernels.gemm.variants import rows_are_aligned

_GLUON_DTYPES = {torch.float16: gl.float16, torch.bfloat16: gl.bfloat16, torch.float32: gl.float32}
_MOST_STRIDE_BYTES = 1 << 34
_MOST_SIDE = 1 << 30  # of a ragged descriptor


def has_tma(device: Device) -> bool:
    return device.simulated or (device.arch.startswith("sm_") and int(device.arch[3:]) >= 90)


def can_describe(tensor: torch.Tensor, unit: int) -> bool:
    strides_fit = all(0 < stride * tensor.itemsize < _MOST_STRIDE_BYTES for stride in tensor.stride())
    sides_fit = all(0 < side <= _MOST_SIDE for side in tensor.shape)
    return sides_fit and strides_fit and rows_are_aligned(tensor, unit) and tensor.stride(unit - 2) == 1


class Descriptor:
    """How tensors of one size and stride are cut into blocks. Triton checks that only once.

    That of a row-major matrix is ragged: a block can end at any row, and so at the end of its group.
    """

    def __init__(self, like: torch.Tensor, unit: int, block: tuple[int, int], gluon: bool) -> None:
        view, sides = (like, block) if unit == 1 else (like.mT, block[::-1])
        box = [1] * (like.ndim - 2) + list(sides)
        is_ragged = like.ndim == 2 and unit == 1
        plain = (create_ragged_descriptor if is_ragged else TensorDescriptor.from_tensor)(view, box)
        self._pattern = plain
        if gluon:
            layout = gl.NVMMASharedLayout.get_default_for(plain.block_shape, _GLUON_DTYPES[like.dtype])
            self._pattern = hopper.TensorDescriptor(
                view, plain.shape, plain.strides, plain.block_shape, layout
            )
        self._pattern.base = None  # a kept plan must not keep the tensor alive

    def __getitem__(self, tensor: Any) -> tuple[Any]:
        """A launch's arguments, for that tensor."""
        descriptor = object.__new__(type(self._pattern))
        descriptor.__dict__.update(self._pattern.__dict__, base=tensor)
        return (descriptor,)


class NoDescriptor:
    """For an operand that is read through pointers."""

    def __getitem__(self, tensor: Any) -> tuple[None]:
        return (None,)
