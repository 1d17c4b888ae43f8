"""One of the two warpgroups: it multiplies half of a tile's rows, and stores them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tiletune.kernels.gemm.device.gate import gate_halves, gate_pairs, halves
from tiletune.kernels.gemm.device.matrices import matrix, multiple, on_16_bytes, ragged
from tiletune.kernels.gemm.device.schedule import divide
from tiletune.kernels.gemm.device.specialised import rings
from tiletune.kernels.gemm.device.specialised.loader import draw, has_rows, overhang
from tiletune.kernels.gemm.device.specialised.renamed import sync_warpgroup, tma_store
from tiletune.kernels.gemm.device.specialised.rings import Board, Job, Stages
from tiletune.kernels.gemm.device.store import apply_epilogue
from tiletune.kernels.gemm.device.types import Matrix, Output, Scratch, Tile, Variant


@gluon.jit
def multiply(
    out_tma: tma.tensor_descriptor,
    stages: Stages,
    board: Board,
    staging: gl.shared_memory_descriptor,
    output: Output,
    scratch: Scratch,
    HALF: gl.constexpr,
    V: Variant,
    narrow: tma.tensor_descriptor,
    NARROW: Variant,
) -> gl.tuple:
    """Returns whether the offsets fall. Triton 3.6 lets a partition return only a tuple."""
    out, source, bias = aligned(output.matrix, V), aligned(output.source, V), aligned(output.bias, V)
    output = Output(out, output.n, source, bias, output.alpha, output.beta)
    turn, slot, phase = 0, 0, 0
    job = rings.next_job(board, turn)
    while job.group >= 0:
        if narrow is not None and job.column + V.block_n // V.per_output > output.n:
            halved = rings.in_halves(stages, narrow)
            slot, phase = _do(job, out_tma, halved, slot, phase, staging, output, scratch, HALF, NARROW)
        else:
            slot, phase = _do(job, out_tma, stages, slot, phase, staging, output, scratch, HALF, V)
        turn += 1
        job = rings.next_job(board, turn)
    tma.store_wait(0)
    return (job.row < 0,)


@gluon.jit
def _do(
    job: Job,
    out_tma: tma.tensor_descriptor,
    stages: Stages,
    slot: gl.tensor,
    phase: gl.tensor,
    staging: gl.shared_memory_descriptor,
    output: Output,
    scratch: Scratch,
    HALF: gl.constexpr,
    V: Variant,
) -> gl.tuple:
    """Returns the next slot and phase."""
    half: gl.constexpr = V.block_m // 2
    tile = Tile(job.group, job.row + HALF * half, job.column, job.end)
    if has_rows(tile.row, tile.end, V):
        acc = gl.zeros([half, V.block_n], gl.float32, _sums_layout(V.block_n))
        for step in range(job.steps):
            mbarrier.wait(stages.full.index(slot), phase)
            if V.b_unit == 1:
                b = rings.block_of_b(stages, slot).reshape([V.block_k, V.block_n])
            else:
                b = rings.block_of_b(stages, slot).reshape([V.block_n, V.block_k]).permute([1, 0])
            a = stages.a.index(2 * slot + HALF).reshape([half, V.block_k])
            pending = hopper.warpgroup_mma(a, b, acc, is_async=True)
            acc = hopper.warpgroup_mma_wait(1, [pending])
            mbarrier.arrive(stages.free.index(rings.before(slot, V.stages)), pred=step > 0)
            slot, phase = rings.advance(slot, phase, V.stages)
        total = hopper.warpgroup_mma_wait(0, [acc])
        mbarrier.arrive(stages.free.index(rings.before(slot, V.stages)))
        is_whole = job.slices == 1
        if V.pieces > 0 and job.slices > 1:
            total, is_whole = add_slices(total, scratch, job.slices, HALF, V)
        if is_whole:
            sums = halves(total) if V.per_output == 2 and not V.in_pairs else (total,)
            _store(sums, out_tma, staging, output, tile, 0, V)
        if V.block_n // V.per_output == out_tma.block_type.shape[3]:
            tma.store_wait(0)  # a lone piece leaves the first buffer busy, and not the second
    else:
        slot, phase = rings.skip(stages, slot, phase, job.steps, V.stages)
    return slot, phase


@gluon.jit
def add_slices(
    acc: gl.tensor, scratch: Scratch, slices: gl.tensor, HALF: gl.constexpr, V: Variant
) -> gl.tuple:
    """Stores this slice. The last to arrive adds them all in order. Returns the sum, and whether it did."""
    size: gl.constexpr = acc.shape[0] * acc.shape[1]
    tile = divide(gl.program_id(0), slices)[0]
    arrivals = scratch.counters + 1 + 2 * tile + HALF
    partials = on_16_bytes(scratch.partials) + HALF * size
    gl.store(_places(partials + gl.program_id(0) * (2 * size), V), acc)
    sync_warpgroup()  # one thread counts, for the stores of all
    is_last = draw(arrivals, slices, "acq_rel") == slices - 1
    total = gl.zeros(acc.shape, gl.float32, _sums_layout(V.block_n))
    for program in range(tile * slices, gl.where(is_last, (tile + 1) * slices, 0)):
        total += gl.load(_places(partials + program * (2 * size), V), cache_modifier=".cg")
    return total, is_last


@gluon.jit
def _places(corner: gl.tensor, V: Variant) -> gl.tensor:
    """Of a slice's sums. Added one after the other, the columns' offsets go into the instructions."""
    rows, columns = indices(0, 0, V.block_m // 2, V.block_n, _sums_layout(V.block_n))
    return corner + rows[:, None] * V.block_n + columns[None, :]


@gluon.constexpr_function
def _sums_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def _store(
    sums: gl.tuple,
    out_tma: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    output: Output,
    tile: Tile,
    FIRST: gl.constexpr,
    V: Variant,
) -> None:
    """Halves the sums until a piece fits a staging buffer. The two buffers take turns.

    `sums` is one block, or those of the gates and of their ups.
    """
    height: gl.constexpr = sums[0].shape[0]
    width: gl.constexpr = sums[0].shape[1] // (2 if V.in_pairs else 1)
    if width > out_tma.block_type.shape[3]:
        parts = [halves(block) for block in sums]
        _store([part[0] for part in parts], out_tma, staging, output, tile, FIRST, V)
        _store([part[1] for part in parts], out_tma, staging, output, tile, FIRST + width // 2, V)
    else:
        # What was read left of the tile wraps round to the right of N, where nothing is stored.
        inside = FIRST - overhang(tile.column, output.n, V) & V.block_n // V.per_output - 1
        column = multiple(tile.column + inside, width)
        values = _values(sums, output, tile, column, V)
        buffer = staging.index(FIRST // width % 2)
        tma.store_wait(1)
        sync_warpgroup()
        buffer.reshape([height, width]).store(values)
        hopper.fence_async_shared()
        sync_warpgroup()
        tma_store(out_tma, ragged(tile.row, tile.end, column), buffer)


@gluon.jit
def _values(sums: gl.tuple, output: Output, tile: Tile, column: gl.tensor, V: Variant) -> gl.tensor:
    """What to store for a piece that starts at the output's `column`."""
    width: gl.constexpr = sums[0].shape[1]
    layout: gl.constexpr = _sums_layout(width)
    rows, columns = indices(tile.row, 2 * column if V.in_pairs else column, sums[0].shape[0], width, layout)
    pieces = [gl.convert_layout(block, layout, assert_trivial=True) for block in sums]
    if V.in_pairs:
        values = gate_pairs(pieces[0], output, tile, columns, V)
    elif V.per_output == 2:
        values = gate_halves(pieces[0], pieces[1], output, tile, columns, V)
    else:
        values = apply_epilogue(pieces[0], output, tile, rows, columns, V)
    return values


@gluon.jit
def indices(
    row: gl.tensor, column: gl.tensor, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    rows = row + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))
    return rows, column + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def aligned(of: Matrix, V: Variant) -> Matrix:
    """What is known of the kernel's arguments does not reach a partition, so it is said again."""
    pointer = on_16_bytes(of.pointer) if V.out_align > 1 else of.pointer
    return matrix(pointer, of.row_stride, of.column_stride, V.out_unit, V.out_align)
