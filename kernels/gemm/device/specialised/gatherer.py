"""Two warps that fetch the rows of A which an index names, by `cp.async`: Hopper's TMA cannot gather.

They follow the loader's board of jobs. Each thread arrives at a stage's barrier when its own copies have
landed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tiletune.kernels.gemm.device.matrices import multiple, on_16_bytes
from tiletune.kernels.gemm.device.schedule import divide, share_of
from tiletune.kernels.gemm.device.specialised import rings
from tiletune.kernels.gemm.device.specialised.renamed import async_load
from tiletune.kernels.gemm.device.specialised.rings import Board, Stages
from tiletune.kernels.gemm.device.types import Matrix, Steps, Variant

WARPS = gl.constexpr(2)


@gluon.jit
def gather(a: Matrix, index: gl.tensor, k: gl.tensor, stages: Stages, board: Board, V: Variant) -> None:
    half: gl.constexpr = V.block_m // 2
    vector: gl.constexpr = 128 // a.pointer.dtype.element_ty.primitive_bitwidth
    across: gl.constexpr = V.block_k // vector
    layout: gl.constexpr = gl.BlockedLayout([1, vector], [32 // across, across], [WARPS, 1], [1, 0])
    down, depth = (
        gl.arange(0, half, gl.SliceLayout(1, layout)),
        gl.arange(0, V.block_k, gl.SliceLayout(0, layout)),
    )
    first, k = on_16_bytes(a.pointer), multiple(k, vector)
    turn, slot, phase = 0, 0, 1
    job = rings.next_job(board, turn, WARPS)
    while job.group >= 0:
        # Counted in vectors, a row's start takes one register. It is negative for a row past the tile's end.
        starts: gl.tuple = ()
        for i in gl.static_range(2):
            rows = job.row + i * half + down
            starts += (
                gl.load(index + rows, mask=rows < job.end, other=-1) * (a.row_stride // vector).to(gl.int32),
            )
        steps = Steps(0, gl.cdiv(k, V.block_k))
        if V.pieces > 0:
            steps = share_of(steps, divide(gl.program_id(0), job.slices)[1], job.slices)
        for step in range(steps.first, steps.end):
            columns = step * V.block_k + depth
            mbarrier.wait(stages.free.index(slot), phase)
            for i in gl.static_range(2):
                pointers = (first + columns)[None, :] + (starts[i].to(gl.int64) * vector)[:, None]
                inside = (starts[i] >= 0)[:, None] & (columns < k)[None, :]
                async_load(stages.a.index(2 * slot + i), pointers, inside)
            async_copy.mbarrier_arrive(stages.full.index(slot), increment_count=False)
            slot, phase = rings.advance(slot, phase, V.stages)
        turn += 1
        job = rings.next_job(board, turn, WARPS)
