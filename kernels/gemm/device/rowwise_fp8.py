"""FP8 weights without the tensor cores. K must be a positive multiple of 16.

A thread takes a run of 16 along K, in each of a program's columns, and scales each run's sum. Every column is
a block of its own, of runs by places: of a block with three sides, Triton might spread the wrong one.
"""

import triton
import triton.language as tl

from tiletune.kernels.common.numerics import widen
from tiletune.kernels.formats.device import widen_fp8
from tiletune.kernels.gemm.device.matrices import block_at, multiple
from tiletune.kernels.gemm.device.types import Matrix, Product, Variant

RUN = tl.constexpr(16)
PREFETCH = tl.constexpr("{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }")


@triton.jit
def load_runs(
    starts: tl.tensor, stride: tl.tensor, inside: tl.tensor, LENGTH: tl.constexpr = RUN
) -> tl.tensor:
    """16 bytes of each at a time, so that one thread gets a whole run, whatever the dtype."""
    if LENGTH * starts.dtype.element_ty.primitive_bitwidth > 128:
        left = load_runs(starts, stride, inside, LENGTH // 2)
        right = load_runs(starts + tl.cast(stride, tl.int64) * (LENGTH // 2), stride, inside, LENGTH // 2)
        runs = tl.join(left, right).permute(0, 2, 1).reshape(starts.shape[0], LENGTH)
    else:
        places = starts[:, None] + tl.arange(0, LENGTH).to(tl.int64)[None, :] * stride
        runs = tl.load(places, mask=inside[:, None], other=0.0)
    return runs


@triton.jit
def load_columns(
    weights: Matrix,
    scales: Matrix,
    starts: tl.tensor,
    inside: tl.tensor,
    columns: tl.tuple,
    SCALE_K: tl.constexpr,
    SCALE_N: tl.constexpr,
    SHARE_SCALES: tl.constexpr,
) -> tl.tuple:
    """Each column's runs at `starts`, and their scales, from matrices over K and N that may differ by run."""
    runs = weights.pointer + starts.to(tl.int64) * weights.row_stride
    of_runs = scales.pointer + block_at(starts, SCALE_K).to(tl.int64) * scales.row_stride
    loaded: tl.tuple = ()
    for i in tl.static_range(len(columns)):
        block = load_runs(runs + columns[i].to(tl.int64) * weights.column_stride, weights.row_stride, inside)
        if i == 0 or not SHARE_SCALES:
            across = block_at(columns[i], SCALE_N).to(tl.int64) * scales.column_stride
            factors = tl.load(of_runs + across, mask=inside, other=0.0)
        loaded += ((block, factors),)
    return loaded


@triton.jit
def prefetch_columns(
    weights: Matrix, starts: tl.tensor, inside: tl.tensor, first: tl.tensor, n: tl.tensor, COUNT: tl.constexpr
) -> None:
    """Asks L2 for what a later step loads. Registers hold too little to keep memory busy by themselves.

    Eight runs make a line, so each of the eight asks for it in another column.
    """
    own = tl.arange(0, starts.shape[0]) % 8
    places = weights.pointer + starts.to(tl.int64) + (first + own).to(tl.int64) * weights.column_stride
    wanted = (inside & (own < COUNT) & (first + own < n)).to(tl.int32)
    tl.inline_asm_elementwise(PREFETCH, "=r,l,r", [places.to(tl.int64), wanted], tl.int32, False, 1)


@triton.jit
def next_step(
    at: tl.tensor, k: tl.tensor, column: tl.tensor, wave: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """Its runs' starts and first column. After a program's last comes the first of one `wave` columns on."""
    is_last = k - at <= BLOCK_K
    starts = tl.arange(0, BLOCK_K // RUN) * RUN + tl.where(is_last, 0, at + BLOCK_K)
    return starts, column + tl.where(is_last, wave, 0)


@triton.jit
def sum_runs(columns: tl.tuple, values: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Runs by columns. `values` is in f32, and `factors` are its runs' scales."""
    if len(columns) == 1:
        weights, scales = columns[0]
        sums = (tl.sum(widen(widen_fp8(weights)) * values, 1) * (scales * factors))[:, None]
    else:
        half: tl.constexpr = len(columns) // 2
        pair = tl.join(sum_runs(columns[:half], values, factors), sum_runs(columns[half:], values, factors))
        sums = pair.permute(0, 2, 1).reshape(values.shape[0], 2 * half)
    return sums


@triton.jit
def columns_from(first: tl.tensor, n: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The last column stands in for those past it."""
    columns: tl.tuple = ()
    for i in tl.static_range(COUNT):
        columns += (tl.minimum(first + i, n - 1),)
    return columns


@triton.jit
def multiply_fp8(
    product: Product, row: tl.tensor, column: tl.tensor, wave: tl.tensor, V: Variant
) -> tl.tensor:
    """It prefetches where it is told how many columns a `wave` of programs takes."""
    a, b, k, columns = product.a, product.b, product.k, columns_from(column, product.n, V.block_n)
    left = a.matrix.pointer + row.to(tl.int64) * a.matrix.row_stride
    share: tl.constexpr = V.b_scale_n % V.block_n == 0
    acc = tl.zeros((V.block_k // RUN, V.block_n), tl.float32)
    tl.assume(k > 0)
    for at in range(0, k, V.block_k):
        starts = multiple(at, RUN) + tl.arange(0, V.block_k // RUN) * RUN
        inside, factors = starts < k, 1.0
        weights = load_columns(b.matrix, b.scales, starts, inside, columns, V.b_scale_k, V.b_scale_n, share)
        values = load_runs(
            left + starts.to(tl.int64) * a.matrix.column_stride, a.matrix.column_stride, inside
        )
        if V.a_format == "fp8":
            of_row = a.scales.pointer + block_at(row, V.a_scale_m).to(tl.int64) * a.scales.row_stride
            along = block_at(starts, V.a_scale_k).to(tl.int64) * a.scales.column_stride
            values, factors = widen_fp8(values), tl.load(of_row + along, mask=inside, other=0.0)
        if wave is not None:
            later, first = next_step(at, k, column, wave, V.block_k)
            prefetch_columns(b.matrix, later, later < k, first, product.n, V.block_n)
        acc += sum_runs(weights, widen(values), factors)
    return tl.sum(acc, 0)[None, :]
