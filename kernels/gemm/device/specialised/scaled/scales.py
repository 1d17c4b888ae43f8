"""The warp that brings each stage its scales, by `cp.async`, which takes any strides and gathered rows.

It follows the loader's board of jobs. Each thread arrives at a stage's barrier when its own copies have
landed. Scales of B that hold for all of K are left to the epilogue.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tiletune.kernels.gemm.device.matrices import block_at
from tiletune.kernels.gemm.device.schedule import divide, share_of
from tiletune.kernels.gemm.device.specialised import rings
from tiletune.kernels.gemm.device.specialised.loader import overhang
from tiletune.kernels.gemm.device.specialised.renamed import async_load
from tiletune.kernels.gemm.device.specialised.rings import Board, Stages
from tiletune.kernels.gemm.device.types import Matrix, Steps, Variant

_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_A_WORD_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


class Scales(NamedTuple):
    """Where they are in memory. `b` is the first group's, over K and N."""

    a: Matrix
    b: Matrix
    group_stride: gl.tensor


class ScaleRing(NamedTuple):
    """A slot holds one scale for each of the tile's rows, and one for each piece of its columns."""

    a: gl.shared_memory_descriptor
    b: gl.shared_memory_descriptor


@gluon.jit
def new_ring(V: Variant) -> ScaleRing:
    return ScaleRing(
        gl.allocate_shared_memory(gl.float32, [V.stages, V.block_m], _FLAT),
        gl.allocate_shared_memory(gl.float32, [V.stages, 2], _FLAT),
    )


@gluon.jit
def fetch(
    scales: Scales,
    row_index: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    ring: ScaleRing,
    stages: Stages,
    board: Board,
    V: Variant,
) -> None:
    a, b = scales.a, scales.b
    down, side = gl.arange(0, V.block_m, _A_WORD_EACH), gl.arange(0, 2, _A_WORD_EACH)
    turn, slot, phase = 0, 0, 1
    job = rings.next_job(board, turn, 1)
    while job.group >= 0:
        rows = gl.minimum(job.row + down, job.end - 1)
        if V.gathers:
            rows = gl.load(row_index + rows)
        columns = job.column - overhang(job.column, n, V)
        if V.per_output == 2:
            columns += side * n
        else:
            columns = gl.minimum(columns + side * 128, n - 1)
        of_rows = block_at(rows, V.a_scale_m) * a.row_stride
        of_columns = job.group * scales.group_stride + block_at(columns, V.b_scale_n) * b.column_stride
        steps = Steps(0, gl.cdiv(k, V.block_k))
        if V.pieces > 0:
            steps = share_of(steps, divide(gl.program_id(0), job.slices)[1], job.slices)
        for step in range(steps.first, steps.end):
            mbarrier.wait(stages.free.index(slot), phase)
            along = block_at(step, V.a_scale_k // V.block_k) * a.column_stride
            async_load(ring.a.index(slot), a.pointer + (of_rows + along))
            if V.b_scale_k > 0:
                along = block_at(step, V.b_scale_k // V.block_k) * b.row_stride
                async_load(ring.b.index(slot), b.pointer + (of_columns + along))
            async_copy.mbarrier_arrive(stages.full.index(slot), increment_count=False)
            slot, phase = rings.advance(slot, phase, V.stages)
        turn += 1
        job = rings.next_job(board, turn, 1)
