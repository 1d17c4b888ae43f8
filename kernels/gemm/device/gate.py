"""A gate as the epilogue: two columns of B make one of the output.

A tile's `column` and the product's `n` count the output's. The tile's block of B has its gates in the left
half and their ups in the right, which leaves each pair of sums in one thread. Only interleaved columns that
are adjacent in memory cannot be parted by a load. They stay `in_pairs`.
"""

import triton
import triton.language as tl

from tiletune.kernels.common.numerics import narrow, widen
from tiletune.kernels.epilogue.device import gated
from tiletune.kernels.gemm.device.matrices import multiple
from tiletune.kernels.gemm.device.types import Matrix, Output, Tile, Variant


@triton.jit
def weight_columns(tile: Tile, n: tl.tensor, V: Variant) -> tl.tuple:
    """The columns of B in a tile's block, and which of them exist."""
    at = tl.arange(0, V.block_n)
    if V.in_pairs:
        columns = 2 * tile.column + at
        inside = columns < (multiple(2 * n, V.b_align) if V.b_unit == 1 else 2 * n)
    else:
        n = multiple(n, V.b_align) if V.b_unit == 1 else n
        own, side = tile.column + at % (V.block_n // 2), at // (V.block_n // 2)
        columns, inside = 2 * own + side if V.interleaved else own + side * n, own < n
    return columns, inside


@triton.jit
def halves(acc: tl.tensor) -> tl.tuple:
    return acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def read_bias(bias: Matrix, group: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    pointers = bias.pointer + group.to(tl.int64) * bias.row_stride + columns.to(tl.int64) * bias.column_stride
    return widen(tl.load(pointers, mask=inside, other=0.0))[None, :]


@triton.jit
def gate_pairs(acc: tl.tensor, output: Output, tile: Tile, columns: tl.tensor, V: Variant) -> tl.tensor:
    """What to store for these `columns` of B."""
    if V.has_bias:
        acc += read_bias(output.bias, tile.group, columns, columns < 2 * multiple(output.n, V.out_align))
    gate, up = acc.reshape(acc.shape[0], acc.shape[1] // 2, 2).split()
    return narrow(
        gated(gate, up, V.activation, V.gate_alpha, V.gate_limit), output.matrix.pointer.dtype.element_ty
    )


@triton.jit
def gate_halves(
    gate: tl.tensor, up: tl.tensor, output: Output, tile: Tile, columns: tl.tensor, V: Variant
) -> tl.tensor:
    """What to store for these `columns` of the output."""
    if V.has_bias:
        n = multiple(output.n, V.out_align)
        bias = output.bias
        step, apart = (2 * bias.column_stride, 1) if V.interleaved else (bias.column_stride, n)
        ups = bias.pointer + tl.cast(apart, tl.int64) * bias.column_stride
        gate += read_bias(Matrix(bias.pointer, bias.row_stride, step), tile.group, columns, columns < n)
        up += read_bias(Matrix(ups, bias.row_stride, step), tile.group, columns, columns < n)
    return narrow(
        gated(gate, up, V.activation, V.gate_alpha, V.gate_limit), output.matrix.pointer.dtype.element_ty
    )
