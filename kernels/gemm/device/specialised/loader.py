"""The loader: it chooses a program's tiles, and keeps the ring of stages full.

Programs that read the same operand at the same moment share one read of L2, so it pays to keep them in step:

- `specialised` gives that up. It draws tiles from a counter, and skips a half that is past its group's end.
- `dealt` takes every n-th tile, and multiplies an empty half too, so that all tiles take equally long.
- `lockstep` also waits for the other programs after each tile, where they would drift apart all the same.
- `paired` is `lockstep` for an N that leaves the last tiles half empty. They are half as wide, two to a job.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tiletune.kernels.gemm.device.matrices import ragged
from tiletune.kernels.gemm.device.schedule import (
    count_row_tiles,
    divide,
    locate,
    read_groups,
    share_of,
    split_last_wave,
)
from tiletune.kernels.gemm.device.specialised import gatherer, rings
from tiletune.kernels.gemm.device.specialised.renamed import tma_load
from tiletune.kernels.gemm.device.specialised.rings import Board, Job, Stages
from tiletune.kernels.gemm.device.types import Steps, Tile, Variant

_POLLS = gl.constexpr(128)  # about 0.4 µs each


class Tiles(NamedTuple):
    """What the loader chooses tiles from. `tickets` is the counter that all loaders draw from."""

    offs: gl.tensor
    offs_stride: gl.tensor
    groups: gl.tensor
    m: gl.tensor
    n: gl.tensor
    k: gl.tensor
    row_tiles: gl.tensor
    band: gl.tensor
    split_k: gl.tensor
    tickets: gl.tensor


class Place(NamedTuple):
    """The loader's, on the board and in the ring."""

    turn: gl.tensor
    slot: gl.tensor
    phase: gl.tensor


@gluon.jit
def load(
    a: tma.tensor_descriptor,
    b_tma: tma.tensor_descriptor,
    stages: Stages,
    board: Board,
    work: Tiles,
    V: Variant,
    narrow: tma.tensor_descriptor,
    NARROW: Variant,
) -> None:
    """Where A has an index, `a` is a `Gathered`, or None if another partition fetches it.

    `narrow` describes B for the last tiles of `paired`, and is otherwise None.
    """
    width: gl.constexpr = V.block_n // V.per_output
    table, row_tiles, offsets_fall = None, work.row_tiles, False
    if V.groups > 0:
        lanes = gl.arange(0, V.lanes, gl.BlockedLayout([V.lanes // 32], [32], [gl.num_warps()], [0]))
        table = read_groups(work.offs, work.offs_stride, lanes, work.groups, work.m, V)
        row_tiles, offsets_fall = count_row_tiles(table)
    column_tiles = gl.cdiv(work.n, width) if narrow is None else work.n // width
    tiles = row_tiles * column_tiles + (0 if narrow is None else gl.cdiv(row_tiles, 2))
    whole, parts = tiles, 1
    if V.pieces > 0:
        whole, parts = split_last_wave(tiles, work.split_k)
    jobs = gl.where(offsets_fall, -1, whole + (tiles - whole) * parts)  # no register is free for a flag
    job, wave, place, patient = (
        gl.program_id(0),
        0,
        Place(gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(1)),
        True,
    )
    while job < jobs:
        number, slices, steps = job, 1, Steps(0, gl.cdiv(work.k, V.block_k))
        if V.pieces > 0 and job >= whole:
            beyond, part = divide(gl.program_id(0), parts)
            number, slices, steps = whole + beyond, parts, share_of(steps, part, parts)
        if narrow is not None:  # their job goes before those of the same two rows of tiles
            pair, among = divide(job, 2 * column_tiles + 1)
            number = job - pair - 1
            for down in range(2 * pair, gl.where(among == 0, gl.minimum(2 * pair + 2, row_tiles), 0)):
                first = locate(down, table, work.m, 1, work.band, V)
                last = Tile(first.group, first.row, column_tiles * width, first.end)
                place = _load_tile(
                    a, narrow, rings.in_halves(stages, narrow), board, place, last, steps, 1, work, NARROW
                )
        if narrow is None or among > 0:
            tile = locate(number, table, work.m, column_tiles, work.band, V)
            place = _load_tile(a, b_tma, stages, board, place, tile, steps, slices, work, V)
        job += gl.num_programs(0)
        if V.schedule != "dealt":
            ticket = draw(work.tickets, jobs, "relaxed")
            if V.schedule == "specialised":
                job = gl.num_programs(0) + ticket
            elif patient & (job < jobs):
                patient = _wait_for_wave(work.tickets, ticket + 1, place.turn if narrow is None else wave + 1)
        wave += 1
    rings.announce(board, place.turn, Job(-1, jobs, 0, 0, 0, 0))


@gluon.jit
def _load_tile(
    a: tma.tensor_descriptor,
    b_tma: tma.tensor_descriptor,
    stages: Stages,
    board: Board,
    place: Place,
    tile: Tile,
    steps: Steps,
    slices: gl.tensor,
    work: Tiles,
    V: Variant,
) -> Place:
    half: gl.constexpr = V.block_m // 2
    gathers: gl.constexpr = V.gathers and a is not None
    turn, slot, phase = place
    if gathers:
        starts = gatherer.look_up(a, tile.row, tile.end, V)
    rings.announce(
        board, turn, Job(tile.group, tile.row, tile.column, tile.end, steps.end - steps.first, slices)
    )
    column = tile.column - overhang(tile.column, work.n, V)
    both = has_rows(tile.row + half, tile.end, V)
    for at in range(steps.first * V.block_k, steps.end * V.block_k, V.block_k):
        mbarrier.wait(stages.free.index(slot), phase)
        arrival = stages.full.index(slot)
        if V.gathers:
            mbarrier.expect(arrival, b_tma.block_type.nbytes)
        else:
            mbarrier.expect(arrival, b_tma.block_type.nbytes + 2 * a.block_type.nbytes, pred=both)
            mbarrier.expect(arrival, b_tma.block_type.nbytes + a.block_type.nbytes, pred=not both)
        tma_load(b_tma, _corner(tile.group, at, column, V), arrival, rings.block_of_b(stages, slot))
        if gathers:
            gatherer.fetch(a, starts, at, work.k, stages, slot, V)
        elif not V.gathers:
            tma_load(a, ragged(tile.row, tile.end, at), arrival, stages.a.index(2 * slot))
            tma_load(a, ragged(tile.row + half, tile.end, at), arrival, stages.a.index(2 * slot + 1), both)
        slot, phase = rings.advance(slot, phase, V.stages)
    return Place(turn + 1, slot, phase)


@gluon.jit
def _corner(group: gl.tensor, at: gl.tensor, column: gl.tensor, V: Variant) -> gl.tuple:
    """Of a block of B, in its descriptor."""
    if V.b_unit == 1:
        corner: gl.tuple = (group, at, column * V.per_output)
    elif V.per_output == 2:
        corner = (group, 0, column, at)
    else:
        corner = (group, column, at)
    return corner


@gluon.jit
def draw(counter: gl.tensor, total: gl.tensor, ORDER: gl.constexpr) -> gl.tensor:
    """Returns how many were drawn before. There must be `total` draws in all: the last leaves a zero."""
    before = gl.atomic_add(counter, 1, sem=ORDER)
    gl.store(counter, 0, mask=before == total - 1)
    return before


@gluon.jit
def _wait_for_wave(tickets: gl.tensor, loaded: gl.tensor, waves: gl.tensor) -> gl.tensor:
    """Waits for seven programs in eight. False if they do not come, since they may not have started."""
    wanted, polls = waves * gl.num_programs(0) - gl.num_programs(0) // 8, 0
    while (loaded < wanted) & (polls < _POLLS):
        loaded = gl.load(tickets, volatile=True)  # not yet cleared: this program has a draw to make
        polls += 1
    return loaded >= wanted


@gluon.jit
def has_rows(row: gl.tensor, end: gl.tensor, V: Variant) -> gl.tensor:
    """Whether the half of a tile that starts at `row` is loaded and multiplied."""
    return (row < end) | (V.schedule != "specialised")


@gluon.jit
def overhang(column: gl.tensor, n: gl.tensor, V: Variant) -> gl.tensor:
    """How far left of `column` B is read. TMA is slow out of bounds, and one slow tile holds up its wave."""
    grain: gl.constexpr = 128 if V.a_format == "fp8" else 64  # so many columns share a scale
    return gl.minimum(gl.maximum(column + V.block_n // V.per_output - n, 0), column) & -grain
