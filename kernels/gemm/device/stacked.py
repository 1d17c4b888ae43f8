"""The portable kernel for a result [G,M,N]: out[g] = epilogue(a[g] @ b[g]), through pointers.

With `offs`, the groups share one `a` and one `b`, and each sums its own stretch of K. An operand with an
index is then gathered along K. A program computes one tile, or one slice of a tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tiletune.kernels.gemm.device.loop import accumulate
from tiletune.kernels.gemm.device.matrices import block_of, matrix, multiple
from tiletune.kernels.gemm.device.schedule import divide, in_bands, share_of
from tiletune.kernels.gemm.device.slices import finish_slice
from tiletune.kernels.gemm.device.store import finish
from tiletune.kernels.gemm.device.types import (
    UNSPECIALISED,
    Factor,
    Matrix,
    Output,
    Scratch,
    Slice,
    Steps,
    Tile,
    Variant,
)

STACK_UNSPECIALISED = (*UNSPECIALISED, "a_2", "out_2", "source_2")
ANY_ALIGNMENT = ("offs", "alpha", "beta", "a_index", "b_index")


class Stretch(NamedTuple):
    """A group's part of K, without `end`. Where its offsets fall it is empty, and the sums are NaN."""

    first: tl.tensor
    end: tl.tensor
    falls: tl.tensor


class Side(NamedTuple):
    """An operand, and the rows of A or columns of B that a tile takes from it. `index` may be None."""

    matrix: Matrix
    index: tl.tensor
    places: tl.tensor
    inside: tl.tensor


@triton.jit
def locate_in_stack(number: tl.tensor, m: tl.tensor, n: tl.tensor, band: tl.tensor, V: Variant) -> Tile:
    row_tiles, column_tiles = tl.cdiv(m, V.block_m), tl.cdiv(n, V.block_n)
    group, number = divide(number, row_tiles * column_tiles)
    down, across = divide(number, column_tiles)
    down, across = in_bands(down, across, row_tiles, column_tiles, band)
    return Tile(group, down * V.block_m, across * V.block_n, m)


@triton.jit
def stretch_of(group: tl.tensor, offs: tl.tensor, stride: tl.tensor, k: tl.tensor) -> Stretch:
    """All of K where `offs` is None. Offsets are clamped to K."""
    if offs is None:
        first, end = k * 0, k
    else:
        first = tl.load(offs + (group - 1) * stride, mask=group > 0, other=0)
        end = tl.load(offs + group * stride)
    falls = (first < 0) | (end < first)
    return Stretch(tl.where(falls, 0, tl.minimum(first, k)), tl.where(falls, 0, tl.minimum(end, k)), falls)


@triton.jit
def layer_of(
    group: tl.tensor, pointer: tl.tensor, strides: tl.tuple, UNIT: tl.constexpr, ALIGN: tl.constexpr
) -> Matrix:
    """One matrix of a stack."""
    start = pointer + group.to(tl.int64) * multiple(strides[0], ALIGN)
    return matrix(start, strides[1], strides[2], UNIT, ALIGN)


@triton.jit
def gathered(index: tl.tensor, depth: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return depth if index is None else tl.load(index + depth, mask=inside, other=0)


@triton.jit
def _step(acc: tl.tensor, a: Side, b: Side, depth: tl.tensor, inside: tl.tensor, V: Variant) -> tl.tensor:
    left = block_of(a.matrix, a.places, gathered(a.index, depth, inside))
    right = block_of(b.matrix, gathered(b.index, depth, inside), b.places)
    left = tl.load(left, mask=a.inside[:, None] & inside[None, :], other=0.0)
    right = tl.load(right, mask=inside[:, None] & b.inside[None, :], other=0.0)
    return accumulate(acc, left, right, V)


@triton.jit
def _multiply(
    a: Side, b: Side, stretch: Stretch, part: tl.tensor, parts: tl.tensor, RAGGED: tl.constexpr, V: Variant
) -> tl.tensor:
    """An operand that runs along K is read 16 bytes at a time, between the first and last such boundary."""
    align: tl.constexpr = max(V.a_align if V.a_unit == 1 else 1, V.b_align if V.b_unit == 0 else 1)
    first = multiple(stretch.first + (align - 1), align)
    end = multiple(tl.maximum(stretch.end, first), align)
    steps = share_of(Steps(0, tl.cdiv(end - first, V.block_k)), part, parts)
    acc = tl.zeros((V.block_n, V.block_m) if V.swap else (V.block_m, V.block_n), tl.float32)
    for step in range(steps.first, steps.end):
        depth = first + step * V.block_k + tl.arange(0, V.block_k)
        acc = _step(acc, a, b, depth, depth < end, V)
    if RAGGED and align > 1:  # noqa: SIM102
        if (part == 0) & ((stretch.first != first) | (stretch.end != end)):
            i = tl.arange(0, 16)  # up to seven before the first boundary, and seven after the last
            edges = tl.where(i < 8, stretch.first + i, end + i - 8)
            acc = _step(acc, a, b, edges, (edges < stretch.end) & ((i >= 8) | (edges < first)), V)
    acc = tl.where(stretch.falls, float("nan"), acc)
    return acc.T if V.swap else acc


@triton.jit(do_not_specialize=STACK_UNSPECIALISED, do_not_specialize_on_alignment=ANY_ALIGNMENT)
def stacked_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    offs: tl.tensor,
    a_index: tl.tensor,
    b_index: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    band: tl.tensor,
    split_k: tl.tensor,
    a_0: tl.tensor,
    a_1: tl.tensor,
    a_2: tl.tensor,
    b_0: tl.tensor,
    b_1: tl.tensor,
    b_2: tl.tensor,
    out_0: tl.tensor,
    out_1: tl.tensor,
    out_2: tl.tensor,
    source_0: tl.tensor,
    source_1: tl.tensor,
    source_2: tl.tensor,
    bias_0: tl.tensor,
    bias_1: tl.tensor,
    offs_0: tl.tensor,
    alpha_0: tl.tensor,
    beta_0: tl.tensor,
    V: Variant,
) -> None:
    parts = split_k if V.pieces > 0 else 1
    number, part = divide(tl.program_id(0), parts)
    tile = locate_in_stack(number, m, n, band, V)
    rows, columns = tile.row + tl.arange(0, V.block_m), tile.column + tl.arange(0, V.block_n)
    left = Side(
        layer_of(tile.group, a, (a_0, a_1, a_2), V.a_unit, V.a_align),
        a_index,
        rows,
        rows < (multiple(m, V.a_align) if V.a_unit == 0 else m),
    )
    right = Side(
        layer_of(tile.group, b, (b_0, b_1, b_2), V.b_unit, V.b_align),
        b_index,
        columns,
        columns < (multiple(n, V.b_align) if V.b_unit == 1 else n),
    )
    acc = _multiply(left, right, stretch_of(tile.group, offs, offs_0, k), part, parts, offs is not None, V)
    output = Output(
        layer_of(tile.group, out, (out_0, out_1, out_2), V.out_unit, V.out_align),
        n,
        layer_of(tile.group, source, (source_0, source_1, source_2), V.out_unit, V.out_align),
        matrix(bias, bias_0, bias_1, V.out_unit, V.out_align),
        Factor(alpha, alpha_0),
        Factor(beta, beta_0),
    )
    if V.pieces > 0:
        finish_slice(acc, output, tile, Slice(Scratch(partials, counters), number, part, parts), V)
    else:
        finish(acc, output, tile, V)
