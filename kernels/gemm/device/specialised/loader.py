"""The loader warp: it chooses a program's tiles, and keeps the ring of stages full.

Programs that read the same operand at the same moment share one read of L2, so it pays to keep them in step:

- `specialised` gives that up. It draws tiles from a counter, and skips a half that is past its group's end.
- `dealt` takes every n-th tile, and multiplies an empty half too, so that all tiles take equally long.
- `lockstep` also waits for the other programs after each tile, where they would drift apart all the same.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tiletune.kernels.gemm.device.specialised import rings
from tiletune.kernels.gemm.device.tiles import (
    count_row_tiles,
    divide,
    locate,
    ragged,
    read_groups,
    split_last_wave,
    steps_of,
)
from tiletune.kernels.gemm.device.variant import Variant

_POLLS = gl.constexpr(128)  # about 0.4 µs each


@gluon.jit
def load(
    a_tma: tma.tensor_descriptor,
    b_tma: tma.tensor_descriptor,
    stages: gl.tuple,
    board: gl.tuple,
    work: gl.tuple,
    V: Variant,
) -> None:
    a_ring, b_ring, full, free = stages
    offs, offs_0, groups, m, n, k, row_tiles, band, split_k, tickets = work
    half: gl.constexpr = V.block_m // 2
    table, offsets_fall = None, False
    if V.groups > 0:
        lanes = gl.arange(0, V.lanes, gl.BlockedLayout([V.lanes // 32], [32], [1], [0]))
        table = read_groups(offs, offs_0, lanes, groups, m, V)
        row_tiles, offsets_fall = count_row_tiles(table)
    column_tiles = gl.cdiv(n, V.block_n)
    tiles = row_tiles * column_tiles
    whole, parts = tiles, 1
    if V.pieces > 0:
        whole, parts = split_last_wave(tiles, split_k)
    jobs = gl.where(offsets_fall, -1, whole + (tiles - whole) * parts)  # no register is free for a flag
    job, turn, slot, phase, patient = gl.program_id(0), 0, 0, 1, True
    while job < jobs:
        tile, slices, first, last = job, 1, 0, gl.cdiv(k, V.block_k)
        if V.pieces > 0 and job >= whole:
            beyond, part = divide(gl.program_id(0), parts)
            tile, slices = whole + beyond, parts
            first, last = steps_of(last, part, parts)
        group, row, column, end = locate(divide(tile, column_tiles), table, m, column_tiles, band, V)
        rings.announce(board, turn, (group, row, column, end, last - first, slices))
        column -= overhang(column, n, V)
        both = has_rows(row + half, end, V)
        for at in range(first * V.block_k, last * V.block_k, V.block_k):
            mbarrier.wait(free.index(slot), phase)
            arrival = full.index(slot)
            mbarrier.expect(arrival, b_tma.block_type.nbytes + 2 * a_tma.block_type.nbytes, pred=both)
            mbarrier.expect(arrival, b_tma.block_type.nbytes + a_tma.block_type.nbytes, pred=not both)
            corner = (group, at, column) if V.b_unit == 1 else (group, column, at)
            tma.async_copy_global_to_shared(b_tma, corner, arrival, b_ring.index(slot))
            tma.async_copy_global_to_shared(a_tma, ragged(row, end, at), arrival, a_ring.index(2 * slot))
            lower = a_ring.index(2 * slot + 1)
            tma.async_copy_global_to_shared(a_tma, ragged(row + half, end, at), arrival, lower, both)
            slot, phase = rings.advance(slot, phase, V.stages)
        job += gl.num_programs(0)
        if V.schedule != "dealt":
            ticket = draw(tickets, jobs, "relaxed")
            if V.schedule == "specialised":
                job = gl.num_programs(0) + ticket
            elif patient & (job < jobs):
                patient = _wait_for_wave(tickets, ticket + 1, turn)
        turn += 1
    rings.announce(board, turn, (-1, jobs))


@gluon.jit
def draw(counter: gl.tensor, total: gl.tensor, ORDER: gl.constexpr) -> gl.tensor:
    """Returns how many were drawn before. There must be `total` draws in all: the last leaves a zero."""
    before = gl.atomic_add(counter, 1, sem=ORDER)
    gl.store(counter, 0, mask=before == total - 1)
    return before


@gluon.jit
def _wait_for_wave(tickets: gl.tensor, loaded: gl.tensor, wave: gl.tensor) -> gl.tensor:
    """Waits for seven programs in eight. False if they do not come, since they may not have started."""
    wanted, polls = (wave + 1) * gl.num_programs(0) - gl.num_programs(0) // 8, 0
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
    return gl.minimum(gl.maximum(column + V.block_n - n, 0), column) & -64
