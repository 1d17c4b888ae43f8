"""Which output tile a program computes.

Tiles are numbered group by group. Within a group they go down bands of `band` row tiles, column after
column, so that the programs running at one time share rows of A and columns of B in L2.
"""

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

from tiletune.kernels.gemm.device.variant import Variant


@triton.jit
def read_groups(
    offs: tl.tensor,
    stride: tl.tensor,
    index: tl.tensor,
    groups: tl.tensor,
    m: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """For each group in the block `index`: its first row, its end row, and its first and end row tile.

    Offsets are clamped, so those that fall or pass M cannot lead out of bounds.
    """
    ends = tl.load(offs + index * stride, mask=index < groups, other=0)
    starts = tl.load(offs + (index - 1) * stride, mask=(index > 0) & (index < groups), other=0)
    starts = tl.minimum(tl.maximum(starts, 0), m)
    ends = tl.minimum(tl.maximum(ends, starts), m)
    counts = divide(ends - starts + (BLOCK_M - 1), BLOCK_M)[0]
    tile_ends = tl.cumsum(counts, 0)
    return index, starts, ends, tile_ends - counts, tile_ends


@triton.jit
def count_row_tiles(table: tl.tuple, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.max(table[4], 0), most)


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tuple:
    """Quotient and remainder of numbers that are not negative, which saves the handling of signs."""
    quotient = (tl.cast(x, tl.uint32) // tl.cast(y, tl.uint32)).to(tl.int32)
    return quotient, x - quotient * y


@triton.jit
def in_bands(
    down: tl.tensor, across: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, band: tl.tensor
) -> tl.tuple:
    """The row tile and column tile that take the turn of (down, across). `band` is a power of two."""
    top = down & -band
    across, below = divide((down - top) * column_tiles + across, tl.minimum(band, row_tiles - top))
    return top + below, across


@triton.jit
def locate(
    turn: tl.tuple, table: tl.tuple, m: tl.tensor, column_tiles: tl.tensor, band: tl.tensor, V: Variant
) -> tl.tuple:
    """A tile's group, first row and first column, and its group's end row.

    `turn` is the tile's number divided by `column_tiles`. `table` is None for a dense GEMM.
    """
    down, across = turn
    if table is None:
        group, start, end = down * 0, 0, m
    else:
        index, starts, ends, tile_starts, tile_ends = table
        mine = ((tile_starts <= down) & (down < tile_ends)).to(tl.int32)
        group, start, end = tl.sum(mine * index, 0), tl.sum(mine * starts, 0), tl.sum(mine * ends, 0)
        down -= tl.sum(mine * tile_starts, 0)
    down, across = in_bands(
        down, across, divide(end - start + (V.block_m - 1), V.block_m)[0], column_tiles, band
    )
    return group, start + down * V.block_m, across * V.block_n, end


@triton.jit
def ragged(row: tl.tensor, end: tl.tensor, column: tl.tensor) -> tl.tuple:
    """A block's corner in a ragged descriptor, such that the rows from `end` on are out of bounds."""
    first, second, third = to_ragged_indices(0, end, row)
    return first, second, third, column


@triton.jit
def multiple(x: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`x`, which is a multiple of ALIGN, in a form from which the compiler sees that and widens accesses."""
    return x // ALIGN * ALIGN


@triton.jit
def matrix(
    pointer: tl.tensor, stride_0: tl.tensor, stride_1: tl.tensor, UNIT: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tuple:
    """A pointer with its two strides, and all that is known of them."""
    return (
        pointer,
        1 if UNIT == 0 else multiple(stride_0, ALIGN),
        1 if UNIT == 1 else multiple(stride_1, ALIGN),
    )


@triton.jit
def block_of(of: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Pointers into a `matrix`. Offsets are 64 bits wide, for tensors of more than 2³¹ elements."""
    return of[0] + rows.to(tl.int64)[:, None] * of[1] + columns.to(tl.int64)[None, :] * of[2]
