"""TMA descriptors, made on the host."""

from dataclasses import dataclass
from typing import Any

import torch
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from tiletune.autotune.declare.runtime import describe
from tiletune.autotune.values.records import Device
from tiletune.kernels.formats.operand import stored
from tiletune.kernels.gemm.launch.strides import rows_are_aligned, unit_dimension
from tiletune.kernels.gemm.problem import Gate, Problem

_MOST_STRIDE_BYTES = 1 << 34
_MOST_SIDE = 1 << 30  # of a ragged descriptor


def has_tma(device: Device) -> bool:
    return device.simulated or (device.arch.startswith("sm_") and int(device.arch[3:]) >= 90)


def can_describe(tensor: torch.Tensor, unit: int) -> bool:
    strides_fit = all(0 < stride * tensor.itemsize < _MOST_STRIDE_BYTES for stride in tensor.stride())
    sides_fit = all(0 < side <= _MOST_SIDE for side in tensor.shape)
    return sides_fit and strides_fit and rows_are_aligned(tensor, unit) and tensor.stride(unit - 2) == 1


def describable(problem: Problem) -> tuple[bool, bool]:
    """For A and for B. A block must start on 16 bytes, which a group of a transposed A need not.

    Nor can it gather rows, or join two runs of adjacent columns, as those of gates and their ups are.
    """
    if not has_tma(describe(problem.a.device)):
        return False, False
    a, b = stored(problem.a), stored(problem.weights)
    a_unit, b_unit = unit_dimension([a], 1), unit_dimension([b], 0)
    a_fits = problem.rows is None and can_describe(a, a_unit) and (a_unit == 1 or problem.offs is None)
    in_two_runs = problem.gate is not None and not problem.gate.interleaved and b_unit == 1
    return a_fits, can_describe(b, b_unit) and not in_two_runs and problem.b_format.kind != "mxfp4"


@dataclass(frozen=True)
class Blocks:
    """How a descriptor cuts a tensor's last two dimensions, of which `unit` has stride 1."""

    height: int
    width: int
    unit: int
    for_gluon: bool = False
    gate: Gate | None = None  # whose columns come as two halves of a block, where they are not the unit

    def describe(self, tensor: torch.Tensor) -> Any:
        """That of a row-major matrix is ragged: a block can end at any row, such as its group's last."""
        sides = [self.height, self.width]
        view, box = (tensor, sides) if self.unit == 1 else (tensor.mT, sides[::-1])
        if self.gate is not None and self.unit == 0:
            view = (
                view.unflatten(1, (-1, 2)).transpose(1, 2)
                if self.gate.interleaved
                else view.unflatten(1, (2, -1))
            )
            box = [2, self.width // 2, self.height]
        is_ragged = tensor.ndim == 2 and self.unit == 1
        make = create_ragged_descriptor if is_ragged else TensorDescriptor.from_tensor
        plain = make(view, [1] * (tensor.ndim - 2) + box)
        return _for_gluon(plain) if self.for_gluon else plain


def _for_gluon(plain: TensorDescriptor) -> Any:
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.nvidia import hopper

    dtype = {
        torch.float16: gl.float16,
        torch.bfloat16: gl.bfloat16,
        torch.float32: gl.float32,
        torch.float8_e4m3fn: gl.float8e4nv,
    }[plain.base.dtype]
    layout = gl.NVMMASharedLayout.get_default_for(plain.block_shape, dtype)
    return hopper.TensorDescriptor(plain.base, plain.shape, plain.strides, plain.block_shape, layout)
