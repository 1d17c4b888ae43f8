"""Which output tile a program computes.

Tiles are numbered group by group. Within a group they go down bands of `band` row tiles, column after
column, so that the programs running at one time share rows of A and columns of B in L2.

A group's row tiles are no taller than their number needs, so that they take about equally long and read B
together. The `specialised` schedule fills them instead, because it skips an empty half.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tiletune.kernels.gemm.device.types import Steps, Tile, Variant

_FALLEN = tl.constexpr(2**31 - 1)  # more than any count of row tiles


class Groups(NamedTuple):
    """Each lane holds a run of groups. `rows` and `tiles` bound them, and so are one longer than the run."""

    first: tl.tensor
    rows: tl.tuple
    tiles: tl.tuple
    falls: tl.tensor  # whether the lane's offsets fall, which makes the rest meaningless


@triton.jit
def read_groups(
    offs: tl.tensor, stride: tl.tensor, lanes: tl.tensor, groups: tl.tensor, m: tl.tensor, V: Variant
) -> Groups:
    """Offsets are clamped to M."""
    run: tl.constexpr = V.groups // V.lanes
    ends: tl.tuple = ()
    for i in tl.static_range(-1, run):
        group = tl.minimum(lanes * run + i, groups - 1)
        ends += (tl.load(offs + group * stride, mask=group >= 0, other=0),)
    rows = [tl.minimum(end, m) for end in ends]
    within: tl.tuple = (lanes * 0,)
    falls = lanes < 0
    for i in tl.static_range(run):
        within += (within[i] + divide(rows[i + 1] - rows[i] + (V.block_m - 1), V.block_m)[0],)
        falls |= ends[i + 1] < ends[i]
    before = tl.cumsum(within[run], 0) - within[run]
    return Groups(lanes * run, rows, [before + count for count in within], falls)


@triton.jit
def count_row_tiles(table: Groups) -> tl.tuple:
    """How many there are, and whether the offsets fall, which leaves none."""
    count = tl.max(tl.where(table.falls, _FALLEN, table.tiles[len(table.tiles) - 1]), 0)
    return tl.where(count == _FALLEN, 0, count), count == _FALLEN


@triton.jit
def _find_group(table: Groups, down: tl.tensor) -> tl.tuple:
    """The group that holds row tile `down`, with its first row, its end row and its first row tile."""
    first, rows, tiles = table.first, table.rows, table.tiles
    group, start, end, above = first * 0, first * 0, first * 0, first * 0
    for i in tl.static_range(len(rows) - 1):
        mine = (tiles[i] <= down) & (down < tiles[i + 1])
        group, above = tl.where(mine, first + i, group), tl.where(mine, tiles[i], above)
        start, end = tl.where(mine, rows[i], start), tl.where(mine, rows[i + 1], end)
    return tl.sum(group, 0), tl.sum(start, 0), tl.sum(end, 0), tl.sum(above, 0)


@triton.jit
def split_last_wave(tiles: tl.tensor, split_k: tl.tensor) -> tl.tuple:
    """For a persistent grid: how many tiles stay whole, and the slices of each of the others."""
    left = divide(tiles, tl.num_programs(0))[1]
    parts = tl.minimum(split_k, divide(tl.num_programs(0), tl.maximum(left, 1))[0])
    return tiles - tl.where(parts > 1, left, 0), parts


@triton.jit
def share_of(steps: Steps, part: tl.tensor, parts: tl.tensor) -> Steps:
    """The steps of one split-K slice."""
    count = steps.end - steps.first
    first, _ = divide(count * part, parts)
    end, _ = divide(count * (part + 1), parts)
    return Steps(steps.first + first, steps.first + end)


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
def filled_tile(down: tl.tensor, across: tl.tensor, table: Groups, m: tl.tensor, V: Variant) -> Tile:
    """Row tile `down` of all, where only a group's last is short. `table` is None for a dense GEMM."""
    if table is None:
        group, start, end = down * 0, 0, m
    else:
        group, start, end, above = _find_group(table, down)
        down -= above
    return Tile(group, start + down * V.block_m, across * (V.block_n // V.per_output), end)


@triton.jit
def locate(
    number: tl.tensor, table: Groups, m: tl.tensor, column_tiles: tl.tensor, band: tl.tensor, V: Variant
) -> Tile:
    """`table` is None for a dense GEMM."""
    down, across = divide(number, column_tiles)
    if table is None:
        group, start, end = down * 0, 0, m
    else:
        group, start, end, above = _find_group(table, down)
        down -= above
    row_tiles = divide(end - start + (V.block_m - 1), V.block_m)[0]
    down, across = in_bands(down, across, row_tiles, column_tiles, band)
    height = V.block_m
    if table is not None and V.schedule != "specialised":
        height = divide(end - start - 1, row_tiles)[0] + 1
        end = tl.minimum(end, start + (down + 1) * height)
    return Tile(group, start + down * height, across * (V.block_n // V.per_output), end)
