"""The kernel for about one row in each group, as when a model decodes a few tokens.

A program multiplies one row by a few columns, straight from memory and without the tensor cores. It has no
pipeline to fill and little to look up, and thousands of them share the weights out evenly. Rows come first in
the grid, so those of one group read its weights together, and L2 serves all but the first.
"""

import triton
import triton.language as tl

from tiletune.kernels.common.numerics import widen
from tiletune.kernels.gemm.device.matrices import block_of, matrix, multiple, scales_of, weights_of
from tiletune.kernels.gemm.device.rowwise_fp8 import multiply_fp8
from tiletune.kernels.gemm.device.store import finish, no_group, within
from tiletune.kernels.gemm.device.types import (
    UNSPECIALISED,
    Factor,
    Matrix,
    Operand,
    Output,
    Product,
    Tile,
    Variant,
)


@triton.jit(do_not_specialize=UNSPECIALISED, do_not_specialize_on_alignment=("offs", "alpha", "beta"))
def rowwise_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    offs: tl.tensor,
    row_index: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    groups: tl.tensor,
    wave: tl.tensor,
    a_0: tl.tensor,
    a_1: tl.tensor,
    b_0: tl.tensor,
    b_1: tl.tensor,
    b_2: tl.tensor,
    out_0: tl.tensor,
    out_1: tl.tensor,
    source_0: tl.tensor,
    source_1: tl.tensor,
    bias_0: tl.tensor,
    bias_1: tl.tensor,
    offs_0: tl.tensor,
    alpha_0: tl.tensor,
    beta_0: tl.tensor,
    a_scales_0: tl.tensor,
    a_scales_1: tl.tensor,
    b_scales_0: tl.tensor,
    b_scales_1: tl.tensor,
    b_scales_2: tl.tensor,
    V: Variant,
) -> None:
    output = Output(
        matrix(out, out_0, out_1, V.out_unit, V.out_align),
        n,
        matrix(source, source_0, source_1, V.out_unit, V.out_align),
        matrix(bias, bias_0, bias_1, V.out_unit, V.out_align),
        Factor(alpha, alpha_0),
        Factor(beta, beta_0),
    )
    row = tl.program_id(0)
    column = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * V.block_n
    rows, columns = row + tl.arange(0, 1), column + tl.arange(0, V.block_n)
    group = group_of(row, offs, offs_0, groups, tl.arange(0, V.lanes), V) if V.groups > 0 else row * 0
    if V.b_format == "fp8":
        # Ahead of the branch, its addresses are made during the wait for the offsets.
        own = tl.minimum(group, groups - 1)
        of_a = None if a_scales is None else Matrix(a_scales, a_scales_0, a_scales_1)
        of_b = scales_of(own, Matrix(b_scales, b_scales_1, b_scales_2), b_scales_0)
        left = Operand(matrix(a, a_0, a_1, V.a_unit, V.a_align), None, None, of_a)
        right = Operand(weights_of(own, Matrix(b, b_1, b_2), b_0, V), None, None, of_b)
        source_row = tl.load(row_index + row) if V.gathers else row
        acc = multiply_fp8(Product(left, right, n, k), source_row, column, wave, V)
    if group < groups:
        if V.b_format == "plain":
            left = Operand(matrix(a, a_0, a_1, V.a_unit, V.a_align), None)
            right = Operand(weights_of(group, Matrix(b, b_1, b_2), b_0, V), None)
            acc = _multiply(
                Product(left, right, n, k), tl.load(row_index + rows) if V.gathers else rows, columns, V
            )
        finish(acc, output, Tile(group, row, column, m), V)
    else:
        value = no_group(group > groups, out.dtype.element_ty)
        tl.store(block_of(output.matrix, rows, columns), value, mask=within(rows, columns, m, n, V))


@triton.jit
def group_of(
    row: tl.tensor, offs: tl.tensor, stride: tl.tensor, groups: tl.tensor, lanes: tl.tensor, V: Variant
) -> tl.tensor:
    """Counts the groups that end before `row`: all of them past the last offset, and more if any falls."""
    ended = lanes * 0
    for first in tl.static_range(0, V.groups, V.lanes):
        group = first + lanes
        starts = tl.load(offs + (group - 1) * stride, mask=(group > 0) & (group < groups), other=0)
        ends = tl.load(offs + group * stride, mask=group < groups, other=2**31 - 1)
        ended += tl.where(ends < starts, V.groups + 1, (ends <= row).to(tl.int32))
    return tl.sum(ended, 0)


@triton.jit
def _multiply(product: Product, rows: tl.tensor, columns: tl.tensor, V: Variant) -> tl.tensor:
    """Each thread sums the 16 bytes that it loads at a time. Threads meet only after the loop."""
    a, b, n, k = product.a.matrix, product.b.matrix, product.n, product.k
    vector: tl.constexpr = 128 // a.pointer.dtype.element_ty.primitive_bitwidth
    a_k = multiple(k, V.a_align) if V.a_unit == 1 else k
    b_k = multiple(k, V.b_align) if V.b_unit == 0 else k
    depth = tl.arange(0, V.block_k)
    left = block_of(a, rows, depth)
    right = block_of(Matrix(b.pointer, b.column_stride, b.row_stride), columns, depth)
    acc = tl.zeros((V.block_n, V.block_k // vector), tl.float32)
    for at in range(0, k, V.block_k):
        mask = (columns < n)[:, None] & (depth < b_k - at)[None, :]
        weights = tl.load(right + tl.cast(at, tl.int64) * b.row_stride, mask=mask, other=0.0)
        places = left + tl.cast(at, tl.int64) * a.column_stride
        values = tl.load(places, mask=(depth < a_k - at)[None, :], other=0.0)
        acc += tl.sum((widen(weights) * widen(values)).reshape(V.block_n, V.block_k // vector, vector), 2)
    return tl.sum(acc, 1)[None, :]
