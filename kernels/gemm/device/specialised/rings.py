"""The rings in shared memory through which the loader feeds the warpgroups: stages, and a board of jobs."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tiletune.kernels.gemm.device.specialised.renamed import reinterpret, sync_warpgroup

_JOBS = gl.constexpr(2)  # that the loader may announce ahead
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Stages(NamedTuple):
    """A slot holds both halves of A's block, and B's."""

    a: gl.shared_memory_descriptor
    b: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class Board(NamedTuple):
    jobs: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class Job(NamedTuple):
    """A `Tile`, or a slice of one. The last has the group -1, and a negative row where the offsets fall."""

    group: gl.tensor
    row: gl.tensor
    column: gl.tensor
    end: gl.tensor
    steps: gl.tensor
    slices: gl.tensor


_JOB_WORDS = gl.constexpr(len(Job._fields))


@gluon.jit
def barriers(SLOTS: gl.constexpr, FILLERS: gl.constexpr = 1, READERS: gl.constexpr = 2) -> gl.tuple:
    """Barriers for a ring of slots. Usually the loader fills one, and both warpgroups free it."""
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=FILLERS)
        mbarrier.init(free.index(slot), count=READERS)
    return full, free


@gluon.jit
def in_halves(stages: Stages, b_tma: tma.tensor_descriptor) -> Stages:
    """The same ring, for blocks of B of half the size."""
    shape: gl.constexpr = [2 * stages.b.shape[0]] + b_tma.block_type.shape  # noqa: RUF005
    return Stages(stages.a, reinterpret(stages.b, b_tma.dtype, shape, b_tma.layout), stages.full, stages.free)


@gluon.jit
def block_of_b(stages: Stages, slot: gl.tensor) -> gl.shared_memory_descriptor:
    """Where the ring is cut finer than its slots, a block fills the start of one."""
    return stages.b.index(slot * (stages.b.shape[0] // stages.full.shape[0]))


@gluon.jit
def advance(slot: gl.tensor, phase: gl.tensor, SLOTS: gl.constexpr) -> gl.tuple:
    wraps = slot == SLOTS - 1
    return gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def skip(
    stages: Stages, slot: gl.tensor, phase: gl.tensor, steps: gl.tensor, SLOTS: gl.constexpr
) -> gl.tuple:
    """A warpgroup that has no part in a tile must still free each of its stages."""
    for _ in range(steps):
        mbarrier.wait(stages.full.index(slot), phase)
        sync_warpgroup()
        mbarrier.arrive(stages.free.index(slot))
        slot, phase = advance(slot, phase, SLOTS)
    return slot, phase


@gluon.jit
def before(slot: gl.tensor, SLOTS: gl.constexpr) -> gl.tensor:
    return gl.where(slot == 0, SLOTS - 1, slot - 1)


@gluon.jit
def new_board(READERS: gl.constexpr = 2) -> Board:
    full, free = barriers(_JOBS, 1, READERS)
    return Board(gl.allocate_shared_memory(gl.int32, [_JOBS, 8], _FLAT), full, free)


@gluon.jit
def announce(board: Board, turn: gl.tensor, job: Job) -> None:
    slot = turn % _JOBS
    mbarrier.wait(board.free.index(slot), (turn // _JOBS & 1) ^ 1)
    index = gl.arange(0, 8, gl.BlockedLayout([8], [32], [gl.num_warps()], [0]))
    words = index * 0
    for i in gl.static_range(_JOB_WORDS):
        words = gl.where(index == i, job[i], words)
    board.jobs.index(slot).store(words)
    sync_warpgroup()
    mbarrier.arrive(board.full.index(slot))


@gluon.jit
def next_job(board: Board, turn: gl.tensor, WARPS: gl.constexpr = 4) -> Job:
    slot = turn % _JOBS
    mbarrier.wait(board.full.index(slot), turn // _JOBS & 1)
    layout: gl.constexpr = gl.BlockedLayout([8], [32], [WARPS], [0])
    index, words = gl.arange(0, 8, layout), board.jobs.index(slot).load(layout)
    job: gl.tuple = ()
    for i in gl.static_range(_JOB_WORDS):
        job += (gl.sum(gl.where(index == i, words, 0), 0),)
    sync_warpgroup()
    mbarrier.arrive(board.free.index(slot))
    return Job(*job)
