"""Fetches the rows of A which an index names, by `cp.async`: Hopper's TMA cannot gather.

Each thread arrives at a stage's barrier when its own copies have landed. It takes four warps to keep up with
the tensor cores, so a loader of four does this itself. `gather` is for a kernel that has only two to spare.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tiletune.kernels.gemm.device.matrices import multiple, on_16_bytes
from tiletune.kernels.gemm.device.schedule import divide, share_of
from tiletune.kernels.gemm.device.specialised import rings
from tiletune.kernels.gemm.device.specialised.renamed import async_load
from tiletune.kernels.gemm.device.specialised.rings import Board, Stages
from tiletune.kernels.gemm.device.types import Matrix, Steps, Variant

WARPS, LOADER_WARPS = gl.constexpr(2), gl.constexpr(4)


class Gathered(NamedTuple):
    matrix: Matrix
    index: gl.tensor


@gluon.constexpr_function
def _vector(dtype: gl.dtype) -> int:
    """Elements in 16 bytes."""
    return 128 // dtype.primitive_bitwidth


@gluon.constexpr_function
def _layout(vector: int, block_k: int, warps: int) -> gl.BlockedLayout:
    across = block_k // vector
    return gl.BlockedLayout([1, vector], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def look_up(a: Gathered, row: gl.tensor, end: gl.tensor, V: Variant) -> gl.tuple:
    """Where the rows of a tile's halves start, negative from `end` on. In vectors, each is one register."""
    half: gl.constexpr = V.block_m // 2
    vector: gl.constexpr = _vector(a.matrix.pointer.dtype.element_ty)
    upper = row + gl.arange(0, half, gl.SliceLayout(1, _layout(vector, V.block_k, gl.num_warps())))
    stride = (a.matrix.row_stride // vector).to(gl.int32)
    return [gl.load(a.index + rows, mask=rows < end, other=-1) * stride for rows in (upper, upper + half)]


@gluon.jit
def fetch(
    a: Gathered,
    starts: gl.tuple,
    at: gl.tensor,
    k: gl.tensor,
    stages: Stages,
    slot: gl.tensor,
    V: Variant,
    both: gl.tensor = True,
) -> None:
    """Starts the copies into a slot that is free, of the upper half or of `both`."""
    vector: gl.constexpr = _vector(a.matrix.pointer.dtype.element_ty)
    depth = gl.arange(0, V.block_k, gl.SliceLayout(0, _layout(vector, V.block_k, gl.num_warps())))
    columns = multiple(at, vector) + depth
    first = on_16_bytes(a.matrix.pointer) + columns
    for i in gl.static_range(2):
        if i == 0 or both:
            pointers = first[None, :] + (starts[i].to(gl.int64) * vector)[:, None]
            inside = (starts[i] >= 0)[:, None] & (columns < multiple(k, vector))[None, :]
            async_load(stages.a.index(2 * slot + i), pointers, inside)
    async_copy.mbarrier_arrive(stages.full.index(slot), increment_count=False)


@gluon.jit
def gather(matrix: Matrix, index: gl.tensor, k: gl.tensor, stages: Stages, board: Board, V: Variant) -> None:
    """A partition that follows the loader's board of jobs."""
    a, turn, slot, phase = Gathered(matrix, index), 0, 0, 1
    job = rings.next_job(board, turn, WARPS)
    while job.group >= 0:
        starts, steps = look_up(a, job.row, job.end, V), Steps(0, gl.cdiv(k, V.block_k))
        if V.pieces > 0:
            steps = share_of(steps, divide(gl.program_id(0), job.slices)[1], job.slices)
        both = V.schedule != "specialised" or job.row + V.block_m // 2 < job.end
        for step in range(steps.first, steps.end):
            mbarrier.wait(stages.free.index(slot), phase)
            fetch(a, starts, step * V.block_k, k, stages, slot, V, both)
            slot, phase = rings.advance(slot, phase, V.stages)
        turn += 1
        job = rings.next_job(board, turn, WARPS)
