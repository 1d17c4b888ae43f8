"""The loader: it draws a program's tiles from a counter, and keeps the stages full.

Hopper's TMA cannot gather, so an operand with an index is copied 16 bytes at a time, by four warps.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from tiletune.kernels.gemm.device.matrices import multiple, on_16_bytes, ragged
from tiletune.kernels.gemm.device.specialised import rings
from tiletune.kernels.gemm.device.specialised.loader import has_rows
from tiletune.kernels.gemm.device.specialised.renamed import async_load, tma_load
from tiletune.kernels.gemm.device.specialised.rings import Board, Job, Stages
from tiletune.kernels.gemm.device.stacked import locate_in_stack, stretch_of
from tiletune.kernels.gemm.device.types import Tile, Variant

_SORTED = gl.constexpr(16)  # groups; more would end on a long run of short ones, which wait for memory
_DRAWN_AHEAD = gl.constexpr(64)  # along K
GATHERING_WARPS = gl.constexpr(4)
# Eight threads copy 128 bytes of one row, so that a thread has few rows to look up.
_GATHERED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [GATHERING_WARPS.value, 1], [1, 0]))


class Tiles(NamedTuple):
    """What the loader chooses tiles from. `tickets` is the counter that all loaders draw from."""

    offs: gl.tensor
    offs_stride: gl.tensor
    groups: gl.tensor
    m: gl.tensor
    n: gl.tensor
    k: gl.tensor
    band: gl.tensor
    tickets: gl.tensor


class Source(NamedTuple):
    """An operand. Where it has an `index`, it is gathered from `pointer`, by its `stride` along K."""

    tma: tma.tensor_descriptor
    pointer: gl.tensor
    stride: gl.tensor
    index: gl.tensor


class Step(NamedTuple):
    """A tile's block from `at` along K, which ends at `end`. `rows` is None where nothing is gathered."""

    tile: Tile
    at: gl.tensor
    end: gl.tensor
    rows: gl.tensor


@gluon.jit
def load(a: Source, b: Source, stages: Stages, board: Board, work: Tiles, V: Variant) -> None:
    # Steps go in runs, whose indices are read a run ahead: such a read queues behind the rows being copied.
    run: gl.constexpr = min(4, max(1, 128 // V.block_k))
    depth: gl.constexpr = run * V.block_k
    gathers: gl.constexpr = a.index is not None or b.index is not None
    index = a.index if a.index is not None else b.index
    threads = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    turns = None if work.offs is None else _last_turns(work)
    jobs = work.groups * gl.cdiv(work.m, V.block_m) * gl.cdiv(work.n, V.block_n)
    job, turn, slot, phase, drawn = gl.program_id(0), 0, 0, 1, threads
    while job < jobs:
        tile = locate_in_stack(job, work.m, work.n, work.band, V)
        if turns is not None:
            tile = Tile(_whose_turn(tile.group, turns, work.groups), tile.row, tile.column, tile.end)
        first, end, falls = stretch_of(tile.group, work.offs, work.offs_stride, work.k)
        if gathers:
            ahead = _look_up(index, first, end, run, V)
        steps = gl.where(falls, -1, gl.cdiv(end - first, V.block_k))
        rings.announce(board, turn, Job(tile.group, tile.row, tile.column, tile.end, steps, 1))
        # The next tile is drawn in time for the answer, but no sooner: another program may be free first.
        draws_at = gl.maximum(end - _DRAWN_AHEAD, first)
        for start in range(first, gl.maximum(end, first + 1), depth):
            if gathers:
                rows, ahead = ahead, _look_up(index, start + depth, end, run, V)
            if (start <= draws_at) & (draws_at < start + depth):
                # With one address in all threads, ptxas would wait for the answer here.
                drawn = gl.atomic_add(
                    work.tickets + threads, threads * 0 + 1, mask=threads == 0, sem="relaxed"
                )
            for i in gl.static_range(run):
                if start + i * V.block_k < end:
                    mbarrier.wait(stages.free.index(slot), phase)
                    step = Step(tile, start + i * V.block_k, end, rows[i] if gathers else None)
                    _fill(a, b, stages, slot, step, work, V)
                    slot, phase = rings.advance(slot, phase, V.stages)
        ticket = gl.sum(gl.where(threads == 0, drawn, 0), 0)
        gl.store(work.tickets, 0, mask=ticket == jobs - 1)  # the last draw leaves a zero
        job = gl.num_programs(0) + ticket
        turn += 1
    rings.announce(board, turn, Job(-1, jobs, 0, 0, 0, 0))


@gluon.jit
def _lanes() -> gl.tensor:
    """The same in every warp."""
    return gl.arange(0, 32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def _last_turns(work: Tiles) -> gl.tensor:
    """The last few groups go longest first, so that programs end together. Lane i has the i-th one's turn."""
    lanes, base = _lanes(), gl.maximum(work.groups - _SORTED, 0)
    exists = base + lanes < work.groups
    ends = work.offs + (base + lanes) * work.offs_stride
    lengths = gl.load(ends, exists, other=0) - gl.load(
        ends - work.offs_stride, exists & (base + lanes > 0), other=0
    )
    turns = lanes * 0
    for other in gl.static_range(_SORTED):
        length = gl.sum(gl.where(lanes == other, lengths, 0), 0)
        precedes = (length > lengths) | ((length == lengths) & (other < lanes))
        turns += (precedes & (base + other < work.groups)).to(gl.int32)
    return gl.where(exists, base + turns, -1)


@gluon.jit
def _whose_turn(turn: gl.tensor, turns: gl.tensor, groups: gl.tensor) -> gl.tensor:
    base = gl.maximum(groups - _SORTED, 0)
    return gl.where(turn < base, turn, base + gl.sum(gl.where(turns == turn, _lanes(), 0), 0))


@gluon.jit
def _fill(a: Source, b: Source, stages: Stages, slot: gl.tensor, step: Step, work: Tiles, V: Variant) -> None:
    half: gl.constexpr = V.block_m // 2
    is_ragged: gl.constexpr = work.offs is not None
    half_bytes: gl.constexpr = a.tma.block_type.nbytes if a.index is None else 0
    b_bytes: gl.constexpr = b.tma.block_type.nbytes if b.index is None else 0
    tile, arrival = step.tile, stages.full.index(slot)
    upper, lower = stages.a.index(2 * slot), stages.a.index(2 * slot + 1)
    both = has_rows(tile.row + half, tile.end, V)
    mbarrier.expect(arrival, b_bytes + 2 * half_bytes, pred=both)
    mbarrier.expect(arrival, b_bytes + half_bytes, pred=not both)
    if b.index is None:
        tma_load(b.tma, _corner(step, tile.column, V.b_unit == 1, is_ragged), arrival, stages.b.index(slot))
    if a.index is None:
        tma_load(a.tma, _corner(step, tile.row, V.a_unit == 0, is_ragged), arrival, upper)
        tma_load(a.tma, _corner(step, tile.row + half, V.a_unit == 0, is_ragged), arrival, lower, both)
    else:
        _gather(a, step.rows, tile.row, work.m, upper)
        _gather(a, step.rows, tile.row + half, work.m, lower)
    if b.index is not None:
        _gather(b, step.rows, tile.column, work.n, stages.b.index(slot))
    if step.rows is not None:
        async_copy.mbarrier_arrive(arrival, increment_count=False)


@gluon.jit
def _corner(step: Step, side: gl.tensor, K_FIRST: gl.constexpr, RAGGED: gl.constexpr) -> gl.tuple:
    group, at = step.tile.group, step.at
    return ragged(at, step.end, side) if RAGGED else (group, at, side) if K_FIRST else (group, side, at)


@gluon.jit
def _look_up(index: gl.tensor, start: gl.tensor, end: gl.tensor, STEPS: gl.constexpr, V: Variant) -> gl.tuple:
    """The rows that each step of a run gathers, and -1 from `end` on."""
    rows: gl.tuple = ()
    places = start + gl.arange(0, V.block_k, gl.SliceLayout(1, _GATHERED))
    for i in gl.static_range(STEPS):
        rows += (gl.load(index + places + i * V.block_k, mask=places < end - i * V.block_k, other=-1),)
    return rows


@gluon.jit
def _gather(
    operand: Source, rows: gl.tensor, first: gl.tensor, end: gl.tensor, block: gl.shared_memory_descriptor
) -> None:
    """Copies `rows` from their element `first` on. What is out of bounds becomes zeros."""
    places = multiple(first, 8) + gl.arange(0, block.shape[3], gl.SliceLayout(0, _GATHERED))
    vectors = rows.to(gl.uint32).to(gl.int64) * (operand.stride // 8).to(gl.uint32).to(
        gl.int64
    )  # one multiply
    starts = on_16_bytes(operand.pointer) + vectors * 8
    inside = (rows >= 0)[:, None] & (places < multiple(end, 8))[None, :]
    target = block.reshape([block.shape[2], block.shape[3]])
    async_load(target, starts[:, None] + places[None, :], inside)
