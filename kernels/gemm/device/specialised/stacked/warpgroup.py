"""One of the two warpgroups: it multiplies half of a tile's rows, and stores them.

A group's K is often only a few steps long, so what lies between two tiles counts: the sums are not cleared,
the next job is read while the last step runs, and where there is room a half tile is stored at once.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tiletune.kernels.gemm.device.matrices import multiple
from tiletune.kernels.gemm.device.specialised import rings
from tiletune.kernels.gemm.device.specialised.loader import has_rows
from tiletune.kernels.gemm.device.specialised.renamed import sync_warpgroup, tma_store
from tiletune.kernels.gemm.device.specialised.rings import Board, Stages
from tiletune.kernels.gemm.device.specialised.warpgroup import aligned, indices
from tiletune.kernels.gemm.device.store import apply_epilogue
from tiletune.kernels.gemm.device.types import Factor, Matrix, Output, Tile, Variant


class Result(NamedTuple):
    tma: tma.tensor_descriptor
    staging: gl.shared_memory_descriptor
    output: Output
    source_stride: gl.tensor  # from group to group


@gluon.jit
def multiply(result: Result, stages: Stages, board: Board, HALF: gl.constexpr, V: Variant) -> None:
    half: gl.constexpr = V.block_m // 2
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, V.block_n, 16])
    acc = gl.zeros([half, V.block_n], gl.float32, layout)
    turn, slot, phase = 0, 0, 0
    job = rings.next_job(board, turn)
    while job.group >= 0:
        tile, steps = Tile(job.group, job.row + HALF * half, job.column, job.end), job.steps
        turn += 1
        if has_rows(tile.row, tile.end, V):
            for step in range(steps):
                mbarrier.wait(stages.full.index(slot), phase)
                a = _as_matrix(stages.a.index(2 * slot + HALF), half, V.block_k, V.a_unit)
                b = _as_matrix(stages.b.index(slot), V.block_k, V.block_n, V.b_unit)
                pending = hopper.warpgroup_mma(a, b, acc, use_acc=step > 0, is_async=True)
                acc = hopper.warpgroup_mma_wait(1, [pending])
                mbarrier.arrive(stages.free.index(rings.before(slot, V.stages)), pred=step > 0)
                slot, phase = rings.advance(slot, phase, V.stages)
            job = rings.next_job(board, turn)
            acc = hopper.warpgroup_mma_wait(0, [acc])
            mbarrier.arrive(stages.free.index(rings.before(slot, V.stages)), pred=steps > 0)
            if steps <= 0:  # an empty group, or offsets that fall
                acc = gl.full(acc.shape, gl.where(steps < 0, float("nan"), 0.0), gl.float32, layout)
            _store(acc, result, tile, 0, V)
        else:
            for _ in range(steps):
                mbarrier.wait(stages.full.index(slot), phase)
                sync_warpgroup()
                mbarrier.arrive(stages.free.index(slot))
                slot, phase = rings.advance(slot, phase, V.stages)
            job = rings.next_job(board, turn)
    tma.store_wait(0)


@gluon.jit
def _as_matrix(
    block: gl.shared_memory_descriptor, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, UNIT: gl.constexpr
) -> gl.shared_memory_descriptor:
    return block.reshape([HEIGHT, WIDTH]) if UNIT == 1 else block.reshape([WIDTH, HEIGHT]).permute([1, 0])


@gluon.jit
def _store(acc: gl.tensor, result: Result, tile: Tile, FIRST: gl.constexpr, V: Variant) -> None:
    """Halves `acc` until a piece fits a staging buffer. The buffers take turns."""
    height: gl.constexpr = acc.shape[0]
    width: gl.constexpr = acc.shape[1]
    if width > result.staging.shape[3]:
        left, right = gl.split(gl.permute(gl.reshape(acc, [height, 2, width // 2]), [0, 2, 1]))
        _store(left, result, tile, FIRST, V)
        _store(right, result, tile, FIRST + width // 2, V)
    else:
        buffers: gl.constexpr = result.staging.shape[0]
        layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])
        piece, column = (
            gl.convert_layout(acc, layout, assert_trivial=True),
            multiple(tile.column + FIRST, width),
        )
        rows, columns = indices(tile.row, column, height, width, layout)
        values = apply_epilogue(piece, _output_of(tile.group, result, V), tile, rows, columns, V)
        buffer = result.staging.index(FIRST // width % buffers)
        tma.store_wait(buffers - 1)
        sync_warpgroup()
        buffer.reshape([height, width]).store(values)
        hopper.fence_async_shared()
        sync_warpgroup()
        tma_store(result.tma, (tile.group, tile.row, column), buffer)


@gluon.jit
def _output_of(group: gl.tensor, result: Result, V: Variant) -> Output:
    output = result.output
    start = output.source.pointer + group.to(gl.int64) * result.source_stride
    source = aligned(Matrix(start, output.source.row_stride, output.source.column_stride), V)
    alpha = Factor(1.0, 0) if output.alpha.given is None else output.alpha
    return Output(output.matrix, output.n, source, aligned(output.bias, V), alpha, output.beta)
