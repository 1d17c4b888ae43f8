"""A warpgroup of the staged kernel: it decodes 64 columns of weights, multiplies, and stores the sums.

`wgmma` takes only its 64-row operand from registers, so the product is transposed, and a tile's rows are the
side whose size is free. There is a loop for each number of parts that hold rows. A warpgroup waits for its
own products, and the others keep the tensor cores busy while it decodes.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tiletune.kernels.gemm.device.gate import halves
from tiletune.kernels.gemm.device.matrices import multiple
from tiletune.kernels.gemm.device.mxfp4.loader import Stages
from tiletune.kernels.gemm.device.mxfp4.operand import read_stage, weights_of_atom
from tiletune.kernels.gemm.device.mxfp4.store import Target, add_slices, keep_slice, store, sums_layout
from tiletune.kernels.gemm.device.specialised import rings
from tiletune.kernels.gemm.device.specialised.renamed import reinterpret
from tiletune.kernels.gemm.device.specialised.rings import Board, Job
from tiletune.kernels.gemm.device.specialised.warpgroup import aligned
from tiletune.kernels.gemm.device.types import Output, Scratch, Tile, Variant


class Place(NamedTuple):
    """In the ring of stages."""

    slot: gl.tensor
    phase: gl.tensor


@gluon.jit
def multiply(
    out_tma: tma.tensor_descriptor,
    stages: Stages,
    board: Board,
    staging: gl.shared_memory_descriptor,
    output: Output,
    scratch: Scratch,
    WHICH: gl.constexpr,
    V: Variant,
) -> gl.tuple:
    """Returns whether the offsets fall. Triton 3.6 lets a partition return only a tuple."""
    width: gl.constexpr = 64 // V.per_output
    out, source, bias = aligned(output.matrix, V), aligned(output.source, V), aligned(output.bias, V)
    target = Target(Output(out, output.n, source, bias, output.alpha, output.beta), out_tma, staging, scratch)
    turn, slot, phase = 0, 0, 0
    job = rings.next_job(board, turn)
    while job.group >= 0:
        tile = Tile(job.group, job.row, multiple(job.column, width) + WHICH * width, job.end)
        if tile.column < output.n:
            parts: gl.constexpr = V.block_m // out_tma.block_type.shape[2]
            slot, phase = _fitted(stages, Place(slot, phase), job, tile, target, parts, WHICH, V)
            if V.pieces > 0 and job.slices > 1:
                add_slices(target, tile, job.slices, WHICH, V)
        else:
            slot, phase = rings.skip(stages, slot, phase, job.steps, V.stages)
        turn += 1
        job = rings.next_job(board, turn)
    tma.store_wait(0)
    return (job.row < 0,)


@gluon.jit
def _fitted(
    stages: Stages,
    place: Place,
    job: Job,
    tile: Tile,
    target: Target,
    PARTS: gl.constexpr,
    WHICH: gl.constexpr,
    V: Variant,
) -> gl.tuple:
    """Each loop has its own stores. If their sums met, ptxas would move them, and wait for each product."""
    height: gl.constexpr = target.tma.block_type.shape[2]
    if PARTS == 1 or tile.end - tile.row > (PARTS - 1) * height:
        pieces, slot, phase = _sum(stages, place, job.steps, height, PARTS, WHICH, V)
        if V.pieces > 0 and job.slices > 1:
            keep_slice(pieces, target.scratch, WHICH, V)
        else:
            for i in gl.static_range(PARTS):
                store(pieces[i], target, Tile(tile.group, tile.row + i * height, tile.column, tile.end), i, V)
    else:
        slot, phase = _fitted(stages, place, job, tile, target, PARTS - 1, WHICH, V)
    return slot, phase


@gluon.jit
def _sum(
    stages: Stages,
    place: Place,
    steps: gl.tensor,
    HEIGHT: gl.constexpr,
    PARTS: gl.constexpr,
    WHICH: gl.constexpr,
    V: Variant,
) -> gl.tuple:
    """Each part's sums, and the next place. A tensor's side is a power of two, so three parts take two."""
    atoms: gl.constexpr = V.block_k // 64
    first: gl.constexpr = HEIGHT * (2 if PARTS == 3 else PARTS)
    sums: gl.tuple = (gl.zeros([64, first], gl.float32, sums_layout(first)),)
    if PARTS == 3:
        sums += (gl.zeros([64, HEIGHT], gl.float32, sums_layout(HEIGHT)),)
    a = reinterpret(stages.a, gl.bfloat16, [V.stages * atoms, V.block_m, 64], gl.NVMMASharedLayout(128, 16))
    slot, phase = place
    for _ in range(steps):
        mbarrier.wait(stages.full.index(slot), phase)
        words, scales = read_stage(stages, slot, WHICH, V)
        for atom in gl.static_range(atoms):
            weights = weights_of_atom(words[4 * atom : 4 * atom + 4], scales[atom])
            pending: gl.tuple = ()
            for i in gl.static_range(len(sums)):
                rows = a.index(slot * atoms + atom).slice(i * first, sums[i].shape[1]).permute([1, 0])
                left = gl.convert_layout(
                    weights, gl.DotOperandLayout(0, sums_layout(sums[i].shape[1]), 2), assert_trivial=True
                )
                pending += (hopper.warpgroup_mma(left, rows, sums[i], is_async=True),)
            sums = (
                hopper.warpgroup_mma_wait(0, pending)
                if PARTS == 3
                else (hopper.warpgroup_mma_wait(0, pending),)
            )
        mbarrier.arrive(stages.free.index(slot))
        slot, phase = rings.advance(slot, phase, V.stages)
    return _cut(sums[0], HEIGHT) + sums[1:], slot, phase


@gluon.jit
def _cut(sums: gl.tensor, HEIGHT: gl.constexpr) -> gl.tuple:
    if sums.shape[1] == HEIGHT:
        pieces = (gl.convert_layout(sums, sums_layout(HEIGHT), assert_trivial=True),)
    else:
        upper, lower = halves(sums)
        pieces = _cut(upper, HEIGHT) + _cut(lower, HEIGHT)
    return pieces
