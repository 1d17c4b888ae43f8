"""The kernel for a list of GEMMs, each with its own M, N and K.

`table` has an `Entry` of int64 for each problem. `like_a` and the other `like_` arguments are
never read: they give the types of the addresses in the table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tiletune.kernels.gemm.device.loop import compute_tile
from tiletune.kernels.gemm.device.matrices import matrix
from tiletune.kernels.gemm.device.schedule import divide, in_bands
from tiletune.kernels.gemm.device.types import (
    Factor,
    Matrix,
    Operand,
    Output,
    Product,
    Scratch,
    Slice,
    Tile,
    Variant,
)


class Entry(NamedTuple):
    """Its head. The `Matrix` of A, B, the output, the source and the bias follow, in that order."""

    first_tile: tl.tensor
    end_tile: tl.tensor
    place: tl.tensor  # in the caller's list, which picks alpha and beta
    m: tl.tensor
    n: tl.tensor
    k: tl.tensor


_HEAD, _MATRIX = tl.constexpr(len(Entry._fields)), tl.constexpr(len(Matrix._fields))
_WORDS = tl.constexpr(_HEAD.value + 5 * _MATRIX.value)
_END_TILE = tl.constexpr(Entry._fields.index("end_tile"))


@triton.jit
def _read_head(words: tl.tensor) -> Entry:
    head: tl.tuple = ()
    for i in tl.static_range(_HEAD):
        head += (tl.load(words + i).to(tl.int32),)
    return Entry(*head)


@triton.jit
def _read_matrix(words: tl.tensor, like: tl.tensor, UNIT: tl.constexpr, ALIGN: tl.constexpr) -> tl.tuple:
    """The matrix at `words`, and the words after it."""
    pointer = tl.load(words).to(like.dtype)
    if ALIGN > 1:
        pointer = tl.multiple_of(pointer, 16)
    return matrix(pointer, tl.load(words + 1), tl.load(words + 2), UNIT, ALIGN), words + _MATRIX


@triton.jit(
    do_not_specialize=("problems", "band", "split_k", "alpha_0", "beta_0"),
    do_not_specialize_on_alignment=("like_a", "like_out", "like_source", "like_bias", "alpha", "beta"),
)
def listed_kernel(
    table: tl.tensor,
    like_a: tl.tensor,
    like_out: tl.tensor,
    like_source: tl.tensor,
    like_bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    problems: tl.tensor,
    band: tl.tensor,
    split_k: tl.tensor,
    alpha_0: tl.tensor,
    beta_0: tl.tensor,
    V: Variant,
) -> None:
    parts = split_k if V.pieces > 0 else 1
    number, part = divide(tl.program_id(0), parts)
    index = tl.arange(0, V.groups)
    tile_ends = tl.load(table + index * _WORDS + _END_TILE, mask=index < problems, other=2**31)
    words = table + tl.sum((tile_ends <= number).to(tl.int32), 0) * _WORDS
    entry = _read_head(words)
    a, words = _read_matrix(words + _HEAD, like_a, V.a_unit, V.a_align)
    b, words = _read_matrix(words, like_a, V.b_unit, V.b_align)
    out, words = _read_matrix(words, like_out, V.out_unit, V.out_align)
    source, words = _read_matrix(words, like_source, V.out_unit, V.out_align)
    bias, words = _read_matrix(words, like_bias, V.out_unit, V.out_align)
    column_tiles = tl.cdiv(entry.n, V.block_n)
    down, across = divide(number - entry.first_tile, column_tiles)
    down, across = in_bands(down, across, tl.cdiv(entry.m, V.block_m), column_tiles, band)
    compute_tile(
        Product(Operand(a, None), Operand(b, None), entry.n, entry.k),
        Output(out, entry.n, source, bias, Factor(alpha, alpha_0), Factor(beta, beta_0)),
        Tile(entry.place, down * V.block_m, across * V.block_n, entry.m),
        Slice(Scratch(partials, counters), number, part, parts) if V.pieces > 0 else None,
        V,
    )
