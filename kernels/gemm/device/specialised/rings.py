"""The rings in shared memory through which the loader feeds the warpgroups: stages, and a board of jobs.

A job is what `locate` returns for a tile, then its steps along K, and how many slices it has.
The last has the group -1, and a negative row where the offsets fall.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

_JOBS = gl.constexpr(2)  # that the loader may announce ahead
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
sync_warpgroup = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier  # renamed in Triton 3.7


@gluon.jit
def barriers(SLOTS: gl.constexpr) -> gl.tuple:
    """Barriers for a ring of slots: the loader fills one, and both warpgroups free it."""
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(free.index(slot), count=2)
    return full, free


@gluon.jit
def advance(slot: gl.tensor, phase: gl.tensor, SLOTS: gl.constexpr) -> gl.tuple:
    wraps = slot == SLOTS - 1
    return gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def before(slot: gl.tensor, SLOTS: gl.constexpr) -> gl.tensor:
    return gl.where(slot == 0, SLOTS - 1, slot - 1)


@gluon.jit
def new_board() -> gl.tuple:
    full, free = barriers(_JOBS)
    return gl.allocate_shared_memory(gl.int32, [_JOBS, 8], _FLAT), full, free


@gluon.jit
def announce(board: gl.tuple, turn: gl.tensor, job: gl.tuple) -> None:
    jobs, full, free = board
    slot = turn % _JOBS
    mbarrier.wait(free.index(slot), (turn // _JOBS & 1) ^ 1)
    index = gl.arange(0, 8, gl.BlockedLayout([8], [32], [1], [0]))
    words = index * 0
    for i in gl.static_range(len(job)):
        words = gl.where(index == i, job[i], words)
    jobs.index(slot).store(words)
    sync_warpgroup()
    mbarrier.arrive(full.index(slot))


@gluon.jit
def next_job(board: gl.tuple, turn: gl.tensor) -> gl.tuple:
    jobs, full, free = board
    slot = turn % _JOBS
    mbarrier.wait(full.index(slot), turn // _JOBS & 1)
    layout: gl.constexpr = gl.BlockedLayout([8], [32], [4], [0])
    index, words = gl.arange(0, 8, layout), jobs.index(slot).load(layout)
    job: gl.tuple = ()
    for i in gl.static_range(6):
        job += (gl.sum(gl.where(index == i, words, 0), 0),)
    sync_warpgroup()
    mbarrier.arrive(free.index(slot))
    return job
