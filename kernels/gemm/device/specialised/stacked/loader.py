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
from tiletune.kernels.gemm.device.types import Variant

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


class Gather(NamedTuple):
    """An operand and its stride along K. It is read through TMA where `index` is None."""

    pointer: gl.tensor
    stride: gl.tensor
    index: gl.tensor


@gluon.jit
def load(
    a_tma: tma.tensor_descriptor,
    b_tma: tma.tensor_descriptor,
    a: Gather,
    b: Gather,
    stages: Stages,
    board: Board,
    work: Tiles,
    V: Variant,
) -> None:
    half: gl.constexpr = V.block_m // 2
    is_ragged: gl.constexpr = work.offs is not None
    gathers: gl.constexpr = a.index is not None or b.index is not None
    half_bytes: gl.constexpr = a_tma.block_type.nbytes if a.index is None else 0
    b_bytes: gl.constexpr = b_tma.block_type.nbytes if b.index is None else 0
    index = a.index if a.index is not None else b.index
    lanes = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    jobs = work.groups * gl.cdiv(work.m, V.block_m) * gl.cdiv(work.n, V.block_n)
    job, turn, slot, phase = gl.program_id(0), 0, 0, 1
    while job < jobs:
        tile = locate_in_stack(job, work.m, work.n, work.band, V)
        first, end, falls = stretch_of(tile.group, work.offs, work.offs_stride, work.k)
        if gathers:
            ahead = _look_up(index, first, end, V)
        steps = gl.where(falls, -1, gl.cdiv(end - first, V.block_k))
        rings.announce(board, turn, Job(tile.group, tile.row, tile.column, tile.end, steps, 1))
        # A short tile's end leaves no time to wait for this. With one address in all lanes, ptxas waits.
        drawn = gl.atomic_add(work.tickets + lanes, lanes * 0 + 1, mask=lanes == 0, sem="relaxed")
        both = has_rows(tile.row + half, tile.end, V)
        for at in range(first, end, V.block_k):
            if gathers:
                rows, ahead = ahead, _look_up(index, at + V.block_k, end, V)
            mbarrier.wait(stages.free.index(slot), phase)
            arrival, upper, lower = (
                stages.full.index(slot),
                stages.a.index(2 * slot),
                stages.a.index(2 * slot + 1),
            )
            mbarrier.expect(arrival, b_bytes + 2 * half_bytes, pred=both)
            mbarrier.expect(arrival, b_bytes + half_bytes, pred=not both)
            if b.index is None:
                corner = _corner(tile.group, at, end, tile.column, V.b_unit == 1, is_ragged)
                tma_load(b_tma, corner, arrival, stages.b.index(slot))
            if a.index is None:
                tma_load(
                    a_tma, _corner(tile.group, at, end, tile.row, V.a_unit == 0, is_ragged), arrival, upper
                )
                corner = _corner(tile.group, at, end, tile.row + half, V.a_unit == 0, is_ragged)
                tma_load(a_tma, corner, arrival, lower, both)
            else:
                _gather(a, rows, tile.row, work.m, upper)
                _gather(a, rows, tile.row + half, work.m, lower)
            if b.index is not None:
                _gather(b, rows, tile.column, work.n, stages.b.index(slot))
            if gathers:
                async_copy.mbarrier_arrive(arrival, increment_count=False)
            slot, phase = rings.advance(slot, phase, V.stages)
        ticket = gl.sum(gl.where(lanes == 0, drawn, 0), 0)
        gl.store(work.tickets, 0, mask=ticket == jobs - 1)  # the last draw leaves a zero
        job = gl.num_programs(0) + ticket
        turn += 1
    rings.announce(board, turn, Job(-1, jobs, 0, 0, 0, 0))


@gluon.jit
def _corner(
    group: gl.tensor,
    at: gl.tensor,
    end: gl.tensor,
    side: gl.tensor,
    K_FIRST: gl.constexpr,
    RAGGED: gl.constexpr,
) -> gl.tuple:
    return ragged(at, end, side) if RAGGED else (group, at, side) if K_FIRST else (group, side, at)


@gluon.jit
def _look_up(index: gl.tensor, at: gl.tensor, end: gl.tensor, V: Variant) -> gl.tensor:
    """The rows that a step gathers, and -1 from `end` on."""
    depth = at + gl.arange(0, V.block_k, gl.SliceLayout(1, _GATHERED))
    return gl.load(index + depth, mask=depth < end, other=-1)


@gluon.jit
def _gather(
    operand: Gather, rows: gl.tensor, first: gl.tensor, end: gl.tensor, block: gl.shared_memory_descriptor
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
