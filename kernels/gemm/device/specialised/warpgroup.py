"""One of the two warpgroups: it multiplies half of a tile's rows, and stores them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tiletune.kernels.gemm.device.specialised import rings
from tiletune.kernels.gemm.device.specialised.loader import draw, has_rows, overhang
from tiletune.kernels.gemm.device.specialised.rings import sync_warpgroup
from tiletune.kernels.gemm.device.tile import apply_epilogue
from tiletune.kernels.gemm.device.tiles import divide, matrix, multiple, ragged
from tiletune.kernels.gemm.device.variant import Variant


@gluon.jit
def multiply(
    out_tma: tma.tensor_descriptor,
    stages: gl.tuple,
    board: gl.tuple,
    staging: gl.shared_memory_descriptor,
    results: gl.tuple,
    scratch: gl.tuple,
    n: gl.tensor,
    HALF: gl.constexpr,
    V: Variant,
) -> gl.tuple:
    """Returns whether the offsets fall. Triton 3.6 lets a partition return only a tuple."""
    a_ring, b_ring, full, free = stages
    half: gl.constexpr = V.block_m // 2
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, V.block_n, 16])
    out, source, bias, alpha, beta = results
    results = aligned(out, V), aligned(source, V), aligned(bias, V), alpha, beta
    turn, slot, phase = 0, 0, 0
    group, row, column, end, steps, slices = rings.next_job(board, turn)
    while group >= 0:
        row += HALF * half
        if has_rows(row, end, V):
            acc = gl.zeros([half, V.block_n], gl.float32, layout)
            for step in range(steps):
                mbarrier.wait(full.index(slot), phase)
                if V.b_unit == 1:
                    b = b_ring.index(slot).reshape([V.block_k, V.block_n])
                else:
                    b = b_ring.index(slot).reshape([V.block_n, V.block_k]).permute([1, 0])
                a = a_ring.index(2 * slot + HALF).reshape([half, V.block_k])
                pending = hopper.warpgroup_mma(a, b, acc, is_async=True)
                acc = hopper.warpgroup_mma_wait(1, [pending])
                mbarrier.arrive(free.index(rings.before(slot, V.stages)), pred=step > 0)
                slot, phase = rings.advance(slot, phase, V.stages)
            total = hopper.warpgroup_mma_wait(0, [acc])
            mbarrier.arrive(free.index(rings.before(slot, V.stages)))
            is_whole = slices == 1
            if V.pieces > 0 and slices > 1:
                total, is_whole = _add_slices(total, scratch, slices, HALF, layout)
            if is_whole:
                _store(total, out_tma, staging, results, (group, row, column, end), n, 0, V)
        else:
            for _ in range(steps):
                mbarrier.wait(full.index(slot), phase)
                sync_warpgroup()
                mbarrier.arrive(free.index(slot))
                slot, phase = rings.advance(slot, phase, V.stages)
        turn += 1
        group, row, column, end, steps, slices = rings.next_job(board, turn)
    tma.store_wait(0)
    return (row < 0,)


@gluon.jit
def _add_slices(
    acc: gl.tensor, scratch: gl.tuple, slices: gl.tensor, HALF: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    """Stores this slice. The last to arrive adds them all in order. Returns the sum, and whether it did."""
    partials, counters = scratch
    size: gl.constexpr = acc.shape[0] * acc.shape[1]
    tile = divide(gl.program_id(0), slices)[0]
    arrivals = counters + 1 + 2 * tile + HALF
    rows, columns = indices(0, 0, acc.shape[0], acc.shape[1], LAYOUT)
    places = rows[:, None] * acc.shape[1] + columns[None, :]
    partials = _on_16_bytes(partials) + HALF * size
    gl.store(partials + gl.program_id(0) * (2 * size) + places, acc)
    sync_warpgroup()  # one thread counts, for the stores of all
    is_last = draw(arrivals, slices, "acq_rel") == slices - 1
    total = gl.zeros(acc.shape, gl.float32, LAYOUT)
    for program in range(tile * slices, gl.where(is_last, (tile + 1) * slices, 0)):
        total += gl.load(partials + program * (2 * size) + places, cache_modifier=".cg")
    return total, is_last


@gluon.jit
def _store(
    acc: gl.tensor,
    out_tma: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    results: gl.tuple,
    place: gl.tuple,
    n: gl.tensor,
    FIRST: gl.constexpr,
    V: Variant,
) -> None:
    """Halves `acc` until a piece fits a staging buffer. The two buffers take turns."""
    height: gl.constexpr = acc.shape[0]
    width: gl.constexpr = acc.shape[1]
    if width > out_tma.block_type.shape[3]:
        left, right = gl.split(gl.permute(gl.reshape(acc, [height, 2, width // 2]), [0, 2, 1]))
        _store(left, out_tma, staging, results, place, n, FIRST, V)
        _store(right, out_tma, staging, results, place, n, FIRST + width // 2, V)
    else:
        group, row, column, end = place
        # What was read left of the tile wraps round to the right of N, where nothing is stored.
        column = multiple(column + (FIRST - overhang(column, n, V) & V.block_n - 1), width)
        layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])
        rows, columns = indices(row, column, height, width, layout)
        piece = gl.convert_layout(acc, layout, assert_trivial=True)
        values = apply_epilogue(piece, results, group, rows, columns, end, n, V)
        buffer = staging.index(FIRST // width % 2)
        tma.store_wait(1)
        sync_warpgroup()
        buffer.reshape([height, width]).store(values)
        hopper.fence_async_shared()
        sync_warpgroup()
        tma.async_copy_shared_to_global(out_tma, ragged(row, end, column), buffer)


@gluon.jit
def indices(
    row: gl.tensor, column: gl.tensor, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    rows = row + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))
    return rows, column + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def aligned(of: gl.tuple, V: Variant) -> gl.tuple:
    """A `matrix`. What is known of the kernel's arguments does not reach a partition, so it is said again."""
    pointer = _on_16_bytes(of[0]) if V.out_align > 1 else of[0]
    return matrix(pointer, of[1], of[2], V.out_unit, V.out_align)


@gluon.jit
def _on_16_bytes(pointer: gl.tensor) -> gl.tensor:
    """A hint needs an operation to stand on, and one that the compiler cannot fold away."""
    return gl.multiple_of((pointer.to(gl.int64) & -16).to(pointer.dtype), 16)
