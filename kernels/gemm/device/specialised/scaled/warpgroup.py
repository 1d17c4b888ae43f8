"""One of the two warpgroups: it multiplies half of a tile's rows, and stores them.

The tensor cores keep too few bits of an FP8 sum, so each step's product is made apart, and then scaled and
added in f32. The warpgroups take turns, so that while one adds, the other has the tensor cores.

There are registers for one product of
64×128 beside two such sums, so a wide tile goes in two pieces. So do gates and ups, whose scales differ.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tiletune.kernels.gemm.device.gate import halves
from tiletune.kernels.gemm.device.specialised import rings
from tiletune.kernels.gemm.device.specialised.loader import has_rows
from tiletune.kernels.gemm.device.specialised.renamed import sync_warpgroup
from tiletune.kernels.gemm.device.specialised.rings import Board, Job, Stages
from tiletune.kernels.gemm.device.specialised.scaled.scales import ScaleRing, Scales
from tiletune.kernels.gemm.device.specialised.scaled.store import (
    HEIGHT,
    Results,
    in_layout,
    store,
    sums_layout,
)
from tiletune.kernels.gemm.device.specialised.warpgroup import add_slices, aligned
from tiletune.kernels.gemm.device.types import Output, Scratch, Tile, Variant


@gluon.jit
def multiply(
    results: Results,
    stages: Stages,
    ring: ScaleRing,
    board: Board,
    scales: Scales,
    scratch: Scratch,
    HALF: gl.constexpr,
    V: Variant,
) -> gl.tuple:
    """Returns whether the offsets fall. Triton 3.6 lets a partition return only a tuple."""
    given = results.output
    source, bias = aligned(given.source, V), aligned(given.bias, V)
    output = Output(given.matrix, given.n, source, bias, given.alpha, given.beta)
    results = Results(output, results.descriptor, results.staging)
    turn, slot, phase = 0, 0, 0
    _turn_barrier("arrive", 0, HALF == 1)
    job = rings.next_job(board, turn)
    while job.group >= 0:
        tile = Tile(job.group, job.row + HALF * HEIGHT, job.column, job.end)
        if has_rows(tile.row, tile.end, V):
            sums, slot, phase = _sum_steps(job, stages, ring, slot, phase, HALF, V)
            is_whole = job.slices == 1
            if V.pieces > 0 and job.slices > 1:
                sums, is_whole = _with_slices(sums, scratch, job.slices, HALF, V)
            if is_whole:
                if V.per_output == 2:
                    store(sums, results, scales, tile, 0, V)
                else:
                    for i in gl.static_range(len(sums)):
                        store((sums[i],), results, scales, tile, i * sums[i].shape[1], V)
        else:
            slot, phase = rings.skip(stages, slot, phase, job.steps, V.stages)
        turn += 1
        job = rings.next_job(board, turn)
    _turn_barrier("sync", 0, HALF == 0)
    tma.store_wait(0)
    return (job.row < 0,)


@gluon.jit
def _sum_steps(
    job: Job,
    stages: Stages,
    ring: ScaleRing,
    slot: gl.tensor,
    phase: gl.tensor,
    HALF: gl.constexpr,
    V: Variant,
) -> gl.tuple:
    """Returns the pieces' sums, and the ring's next slot and phase."""
    width: gl.constexpr = min(V.block_n // V.per_output, 128)
    pieces: gl.constexpr = V.block_n // width
    of_rows: gl.constexpr = gl.SliceLayout(1, sums_layout(width))
    product = gl.zeros([HEIGHT, width], gl.float32, sums_layout(width))
    sums = (product, product) if pieces == 2 else (product,)
    # Since a product might be added to the last, ptxas keeps them all in one set of registers.
    never = job.slices < 0
    in_turns = has_rows(job.row + HEIGHT, job.end, V)
    gl.assume(job.steps > 0)
    for _ in range(job.steps):
        mbarrier.wait(stages.full.index(slot), phase)
        a = stages.a.index(2 * slot + HALF).reshape([HEIGHT, V.block_k])
        b = stages.b.index(slot).reshape([V.block_n, V.block_k])
        added: gl.tuple = ()
        for i in gl.static_range(pieces):
            columns = b.slice(i * width, width).permute([1, 0])
            _turn_barrier("sync", HALF, in_turns)
            pending = hopper.warpgroup_mma(a, columns, product, use_acc=never, is_async=True)
            _turn_barrier("arrive", 1 - HALF, in_turns)
            factors = ring.a.index(slot).slice(HALF * HEIGHT, HEIGHT).load(of_rows)
            if V.b_scale_k > 0:
                factors *= ring.b.index(slot).slice(i, 1).load(of_rows)
            product = hopper.warpgroup_mma_wait(0, [pending])
            if i == pieces - 1:
                sync_warpgroup()
                mbarrier.arrive(stages.free.index(slot))
            added += (_add(sums[i], product, factors[:, None]),)
        sums = added
        slot, phase = rings.advance(slot, phase, V.stages)
    return sums, slot, phase


@gluon.jit
def _turn_barrier(ACTION: gl.constexpr, HALF: gl.constexpr, wanted: gl.tensor) -> None:
    """A warpgroup waits for its turn with "sync", and is given it with "arrive"."""
    barrier: gl.constexpr = ("14", "15")[HALF]  # Triton counts its own from 0
    code: gl.constexpr = (
        "{ .reg .pred p; setp.ne.u32 p, $1, 0; @p bar." + ACTION + " " + barrier + ", 256; mov.u32 $0, 0; }"
    )
    gl.inline_asm_elementwise(code, "=r,r", [gl.cast(wanted, gl.int32)], gl.int32, False, 1)


@gluon.jit
def _add(sums: gl.tensor, product: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """Left to itself, LLVM would put this after the next product, and a third of the sums would spill."""
    code: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(code, "=f,f,f,f", [product, factors, sums], gl.float32, False, 1)


@gluon.jit
def _with_slices(
    sums: gl.tuple, scratch: Scratch, slices: gl.tensor, HALF: gl.constexpr, V: Variant
) -> gl.tuple:
    """As `add_slices`, for all pieces at once."""
    whole = (
        sums[0] if len(sums) == 1 else gl.join(sums[0], sums[1]).permute(0, 2, 1).reshape(HEIGHT, V.block_n)
    )
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, V.block_n, 16])
    total, is_last = add_slices(
        gl.convert_layout(whole, layout, assert_trivial=True), scratch, slices, HALF, V
    )
    return in_layout((total,) if len(sums) == 1 else halves(total)), is_last
