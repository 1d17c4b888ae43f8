"""The portable main loop for quantised operands. `V.scaling` says where their scales come in."""

import triton
import triton.language as tl

from tiletune.kernels.common.numerics import INTERPRETING, narrow, widen
from tiletune.kernels.formats.device import widen_fp8
from tiletune.kernels.gemm.device.gate import weight_columns
from tiletune.kernels.gemm.device.loads import load_a, load_b
from tiletune.kernels.gemm.device.matrices import block_at, block_of
from tiletune.kernels.gemm.device.mxfp4.portable import load_mxfp4
from tiletune.kernels.gemm.device.types import Matrix, Product, Steps, Tile, Variant


@triton.jit
def multiply_quantised(
    acc: tl.tensor, product: Product, tile: Tile, rows: tl.tensor, steps: Steps, V: Variant
) -> tl.tensor:
    a, b, n, k = product.a, product.b, product.n, product.k
    if V.per_output == 2:
        columns, has_column = weight_columns(tile, n, V)
    else:
        columns = tile.column + tl.arange(0, V.block_n)
        has_column = columns < n
    has_row = rows >= 0 if V.gathers else rows < tile.end
    for step in range(steps.first, steps.end):
        at = step * V.block_k
        left = load_a(a, tile, rows, at, k, V)
        if V.b_format == "mxfp4":
            right = load_mxfp4(b, tile, columns, has_column, at, n, k, V)
            if left.dtype == tl.bfloat16:
                acc = _dot(left, narrow(right, tl.bfloat16), acc, V)
            else:  # the weights may lie outside f16's range
                acc = _dot(widen(left), right, acc, V)
        else:
            right = load_b(b, tile, columns, at, n, k, V)
            if V.scaling == "elements":
                depth = at + tl.arange(0, V.block_k)
                of_b = _scales(b.scales, depth, depth < k, columns, has_column, V.b_scale_k, V.b_scale_n)
                if V.a_format == "fp8":
                    of_a = _scales(a.scales, rows, has_row, depth, depth < k, V.a_scale_m, V.a_scale_k)
                    left = widen_fp8(left).to(tl.float32) * of_a
                acc = _dot(widen(left), widen_fp8(right).to(tl.float32) * of_b, acc, V)
            elif V.scaling == "steps":
                if V.per_output == 1 and V.b_scale_n % V.block_n == 0:  # one scale serves the tile
                    factor = _of_columns(b.scales, at, tile.column + tl.arange(0, 1), None, V)
                else:
                    factor = _of_columns(b.scales, at, columns, has_column, V)
                if V.a_format == "fp8":
                    factor = factor * _of_rows(a.scales, rows, has_row, at, V)
                acc += _unscaled(left, right, None, V) * factor
            else:
                acc = _unscaled(left, right, acc, V)
    if V.scaling == "total":
        acc *= _of_columns(b.scales, 0, columns, has_column, V)
    return acc


@triton.jit
def _unscaled(left: tl.tensor, right: tl.tensor, acc: tl.tensor, V: Variant) -> tl.tensor:
    """The FP8 tensor cores read only along K. Both 16-bit dtypes hold every FP8 value."""
    if V.a_format == "plain":
        right = widen_fp8(right)
        if left.dtype == tl.bfloat16:
            right = narrow(right.to(tl.float32), tl.bfloat16)
    elif left.dtype == tl.uint8 or V.a_unit != 1 or V.b_unit != 0:
        left, right = widen_fp8(left), widen_fp8(right)
    return _dot(left, right, acc, V)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor, V: Variant) -> tl.tensor:
    if INTERPRETING:
        left, right = widen(left), widen(right)
    if V.swap:
        left, right = right.T, left.T
    return tl.dot(left, right, acc, input_precision=V.precision if left.dtype == tl.float32 else "ieee")


@triton.jit
def _scales(
    of: Matrix,
    rows: tl.tensor,
    has_row: tl.tensor,
    columns: tl.tensor,
    has_column: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """One for each element."""
    pointers = block_of(of, block_at(rows, HEIGHT), block_at(columns, WIDTH))
    return tl.load(pointers, mask=has_row[:, None] & has_column[None, :], other=0.0)


@triton.jit
def _of_rows(of: Matrix, rows: tl.tensor, has_row: tl.tensor, at: tl.tensor, V: Variant) -> tl.tensor:
    """A's scales for one step, to broadcast over the sums."""
    first = of.pointer + tl.cast(block_at(at, V.a_scale_k), tl.int64) * of.column_stride
    scales = tl.load(
        first + block_at(rows, V.a_scale_m).to(tl.int64) * of.row_stride, mask=has_row, other=0.0
    )
    return scales[None, :] if V.swap else scales[:, None]


@triton.jit
def _of_columns(
    of: Matrix, at: tl.tensor, columns: tl.tensor, has_column: tl.tensor, V: Variant
) -> tl.tensor:
    first = of.pointer + tl.cast(block_at(at, V.b_scale_k), tl.int64) * of.row_stride
    pointers = first + block_at(columns, V.b_scale_n).to(tl.int64) * of.column_stride
    scales = tl.load(pointers) if has_column is None else tl.load(pointers, mask=has_column, other=0.0)
    return scales[:, None] if V.swap else scales[None, :]
