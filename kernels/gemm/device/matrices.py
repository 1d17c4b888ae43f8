"""Addresses in a matrix, with all that is known of its strides."""

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

from tiletune.kernels.gemm.device.types import Matrix, Variant


@triton.jit
def multiple(x: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`x`, which is a multiple of ALIGN, in a form from which the compiler sees that and widens accesses."""
    return x // ALIGN * ALIGN


@triton.jit
def on_16_bytes(pointer: tl.tensor) -> tl.tensor:
    """A hint needs an operation to stand on, and one that the compiler cannot fold away."""
    return tl.multiple_of((pointer.to(tl.int64) & -16).to(pointer.dtype), 16)


@triton.jit
def matrix(
    pointer: tl.tensor, stride_0: tl.tensor, stride_1: tl.tensor, UNIT: tl.constexpr, ALIGN: tl.constexpr
) -> Matrix:
    return Matrix(
        pointer,
        1 if UNIT == 0 else multiple(stride_0, ALIGN),
        1 if UNIT == 1 else multiple(stride_1, ALIGN),
    )


@triton.jit
def weights_of(group: tl.tensor, first: Matrix, group_stride: tl.tensor, V: Variant) -> Matrix:
    """One group's B, from the first group's."""
    pointer = first.pointer + group.to(tl.int64) * multiple(group_stride, V.b_align)
    return matrix(pointer, first.row_stride, first.column_stride, V.b_unit, V.b_align)


@triton.jit
def scales_of(group: tl.tensor, first: Matrix, group_stride: tl.tensor) -> Matrix:
    return Matrix(first.pointer + group.to(tl.int64) * group_stride, first.row_stride, first.column_stride)


@triton.jit
def block_at(place: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Which block of scales holds `place`. A SIZE of 0 is the whole side."""
    return place * 0 if SIZE == 0 else (tl.cast(place, tl.uint32) // SIZE).to(tl.int32)


@triton.jit
def block_of(of: Matrix, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Pointers. Offsets are 64 bits wide, for tensors of more than 2³¹ elements."""
    starts = of.pointer + rows.to(tl.int64)[:, None] * of.row_stride
    return starts + columns.to(tl.int64)[None, :] * of.column_stride


@triton.jit
def ragged(row: tl.tensor, end: tl.tensor, column: tl.tensor) -> tl.tuple:
    """A block's corner in a ragged descriptor, such that the rows from `end` on are out of bounds."""
    first, second, third = to_ragged_indices(0, end, row)
    return first, second, third, column
