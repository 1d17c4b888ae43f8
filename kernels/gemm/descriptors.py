"""TMA descriptors, made on the host."""

from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia import hopper
from triton.tools.tensor_descriptor import TensorDescriptor

from tiletune.autotune.values.records import Device
from tiletune.kernels.gemm.variants import rows_are_aligned

_GLUON_DTYPES = {torch.float16: gl.float16, torch.bfloat16: gl.bfloat16, torch.float32: gl.float32}
_MOST_STRIDE_BYTES = 1 << 40


def has_tma(device: Device) -> bool:
    return device.simulated or (device.arch.startswith("sm_") and int(device.arch[3:]) >= 90)


def can_describe(tensor: torch.Tensor, unit: int) -> bool:
    strides_fit = all(0 < stride * tensor.itemsize < _MOST_STRIDE_BYTES for stride in tensor.stride())
    return (
        tensor.numel() > 0 and strides_fit and rows_are_aligned(tensor, unit) and tensor.stride(unit - 2) == 1
    )


class Descriptor:
    """How tensors of one size and stride are cut into blocks. Triton checks that once; `of` is quick."""

    def __init__(self, like: torch.Tensor, unit: int, block: tuple[int, int], gluon: bool) -> None:
        view, sides = (like, block) if unit == 1 else (like.mT, block[::-1])
        box = [1] * (like.ndim - 2) + list(sides)
        arguments = view, list(view.shape), list(view.stride()), box
        if gluon:
            layout = gl.NVMMASharedLayout.get_default_for(box, _GLUON_DTYPES[like.dtype])
            self._pattern = hopper.TensorDescriptor(*arguments, layout)
        else:
            self._pattern = TensorDescriptor(*arguments)
        self._pattern.base = None  # a kept plan must not keep the tensor alive

    def of(self, tensor: torch.Tensor) -> Any:
        descriptor = object.__new__(type(self._pattern))
        descriptor.__dict__.update(self._pattern.__dict__, base=tensor)
        return descriptor
