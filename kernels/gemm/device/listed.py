"""The kernel for a list of GEMMs, each with its own M, N and K.

`table` has a row of int64 for each problem, laid out as `Row`. `like_a` and the other `like_` arguments are
never read: they give the types of the addresses in the table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tiletune.kernels.gemm.device.tile import compute_tile
from tiletune.kernels.gemm.device.tiles import divide, in_bands, matrix
from tiletune.kernels.gemm.device.variant import Variant


class Row(NamedTuple):
    """A matrix is three words: its address and its two strides. `index` picks alpha and beta."""

    tiles: tuple[int, int]  # first, end
    index_m_n_k: tuple[int, int, int, int]
    a: tuple[int, ...]
    b: tuple[int, ...]
    out: tuple[int, ...]
    source: tuple[int, ...]
    bias: tuple[int, ...]


_WORDS = tl.constexpr(2 + 4 + 5 * 3)


@triton.jit
def _matrix_at(words: tl.tensor, like: tl.tensor, UNIT: tl.constexpr, ALIGN: tl.constexpr) -> tl.tuple:
    pointer = tl.load(words).to(like.dtype)
    if ALIGN > 1:
        pointer = tl.multiple_of(pointer, 16)
    return matrix(pointer, tl.load(words + 1), tl.load(words + 2), UNIT, ALIGN)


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
    tile, part = divide(tl.program_id(0), parts)
    index = tl.arange(0, V.groups)
    tile_ends = tl.load(table + index * _WORDS + 1, mask=index < problems, other=2**31)
    row = table + tl.sum((tile_ends <= tile).to(tl.int32), 0) * _WORDS
    m, n, k = tl.load(row + 3).to(tl.int32), tl.load(row + 4).to(tl.int32), tl.load(row + 5).to(tl.int32)
    column_tiles = tl.cdiv(n, V.block_n)
    down, across = divide(tile - tl.load(row).to(tl.int32), column_tiles)
    down, across = in_bands(down, across, tl.cdiv(m, V.block_m), column_tiles, band)
    place = tl.load(row + 2).to(tl.int32), down * V.block_m, across * V.block_n, m
    a, b = _matrix_at(row + 6, like_a, V.a_unit, V.a_align), _matrix_at(row + 9, like_a, V.b_unit, V.b_align)
    results = (
        _matrix_at(row + 12, like_out, V.out_unit, V.out_align),
        _matrix_at(row + 15, like_source, V.out_unit, V.out_align),
        _matrix_at(row + 18, like_bias, V.out_unit, V.out_align),
        (alpha, alpha_0),
        (beta, beta_0),
    )
    if V.pieces > 0:
        compute_tile((a, b, n, k), None, None, results, (partials, counters, tile, part, parts), place, V)
    else:
        compute_tile((a, b, n, k), None, None, results, None, place, V)
