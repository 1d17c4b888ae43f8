"""The warp-specialised kernel for Hopper, in Gluon: the same contract as `grouped_kernel`, for many rows.

One program stays on each multiprocessor. Its loader warp draws tiles from a counter and keeps a ring of
stages full, so one tile's loads overlap the last one's epilogue. Two warpgroups each multiply half of a
tile's rows. Where a group ends in the first half, the second is neither loaded nor multiplied; drawing tiles
rather than dealing them turns that into time saved.

It needs TMA for A (row-major), B and the output, 16-bit operands, K > 0 and no split-K.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tiletune.kernels.gemm.device import counter
from tiletune.kernels.gemm.device.grouped import UNSPECIALISED
from tiletune.kernels.gemm.device.tile import apply_epilogue, zero_rest
from tiletune.kernels.gemm.device.tiles import (
    count_row_tiles,
    divide,
    locate,
    matrix,
    multiple,
    ragged,
    read_groups,
)
from tiletune.kernels.gemm.device.variant import Variant

STAGING_BYTES = 8192  # four such buffers fit beside four stages of a 128×256×64 tile
_PLACES = gl.constexpr(2)  # tiles that the loader may announce ahead
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_ROWS_OF_16_BYTES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_sync_warpgroup = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier  # renamed in Triton 3.7


@gluon.jit
def _ring(SLOTS: gl.constexpr) -> gl.tuple:
    """Barriers for a ring of slots: the loader fills one, and both warpgroups free it."""
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(free.index(slot), count=2)
    return full, free


@gluon.jit
def _buffers(of: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(of.dtype, [COUNT] + of.block_type.shape, of.layout)  # noqa: RUF005


@gluon.jit
def _advance(slot: gl.tensor, phase: gl.tensor, SLOTS: gl.constexpr) -> gl.tuple:
    wraps = slot == SLOTS - 1
    return gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _before(slot: gl.tensor, SLOTS: gl.constexpr) -> gl.tensor:
    return gl.where(slot == 0, SLOTS - 1, slot - 1)


@gluon.jit
def _announce(board: gl.tuple, turn: gl.tensor, place: gl.tuple) -> None:
    places, full, free = board
    slot = turn % _PLACES
    mbarrier.wait(free.index(slot), (turn // _PLACES & 1) ^ 1)
    i = gl.arange(0, 4, gl.BlockedLayout([4], [32], [1], [0]))
    words = gl.where(i < 2, gl.where(i == 0, place[0], place[1]), gl.where(i == 2, place[2], place[3]))
    places.index(slot).store(words)
    _sync_warpgroup()
    mbarrier.arrive(full.index(slot))


@gluon.jit
def _next_place(board: gl.tuple, turn: gl.tensor) -> gl.tuple:
    places, full, free = board
    slot = turn % _PLACES
    mbarrier.wait(full.index(slot), turn // _PLACES & 1)
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    i, words = gl.arange(0, 4, layout), places.index(slot).load(layout)
    group, row = gl.sum(gl.where(i == 0, words, 0), 0), gl.sum(gl.where(i == 1, words, 0), 0)
    column, end = gl.sum(gl.where(i == 2, words, 0), 0), gl.sum(gl.where(i == 3, words, 0), 0)
    _sync_warpgroup()
    mbarrier.arrive(free.index(slot))
    return group, row, column, end


@gluon.jit
def _load(
    a_tma: tma.tensor_descriptor,
    b_tma: tma.tensor_descriptor,
    stages: gl.tuple,
    board: gl.tuple,
    work: gl.tuple,
    V: Variant,
) -> None:
    a_ring, b_ring, full, free = stages
    offs, offs_0, groups, m, n, k, row_tiles, band, tickets = work
    half: gl.constexpr = V.block_m // 2
    peeked = counter.peek(tickets)
    table = None
    if V.groups > 0:
        index = gl.arange(0, V.groups, gl.BlockedLayout([V.groups // 32], [32], [1], [0]))
        table = read_groups(offs, offs_0, index, groups, m, V.block_m)
        row_tiles = count_row_tiles(table, row_tiles)
    column_tiles = gl.cdiv(n, V.block_n)
    tiles = row_tiles * column_tiles
    tile, turn, slot, phase = gl.program_id(0), 0, 0, 1
    while tile < tiles:
        place = locate(divide(tile, column_tiles), table, m, column_tiles, band, V)
        _announce(board, turn, place)
        group, row, column, end = place
        both = row + half < end
        for at in range(0, k, V.block_k):
            mbarrier.wait(free.index(slot), phase)
            arrival = full.index(slot)
            mbarrier.expect(arrival, b_tma.block_type.nbytes + 2 * a_tma.block_type.nbytes, pred=both)
            mbarrier.expect(arrival, b_tma.block_type.nbytes + a_tma.block_type.nbytes, pred=not both)
            corner = (group, at, column) if V.b_unit == 1 else (group, column, at)
            tma.async_copy_global_to_shared(b_tma, corner, arrival, b_ring.index(slot))
            tma.async_copy_global_to_shared(a_tma, ragged(row, end, at), arrival, a_ring.index(2 * slot))
            lower = a_ring.index(2 * slot + 1)
            tma.async_copy_global_to_shared(a_tma, ragged(row + half, end, at), arrival, lower, both)
            slot, phase = _advance(slot, phase, V.stages)
        if turn == 0:
            counter.join(tickets, peeked)
        tile = gl.num_programs(0) + counter.draw(tickets, tiles)
        turn += 1
    _announce(board, turn, (-1, 0, 0, 0))


@gluon.jit
def _aligned(of: gl.tuple, V: Variant) -> gl.tuple:
    """A `matrix`. What is known of the kernel's arguments does not reach a partition, so it is said again."""
    pointer = of[0]
    if V.out_align > 1:  # a hint needs an operation to stand on, and one that the compiler cannot fold away
        pointer = gl.multiple_of((pointer.to(gl.int64) & -16).to(pointer.dtype), 16)
    return matrix(pointer, of[1], of[2], V.out_unit, V.out_align)


@gluon.jit
def _multiply(
    out_tma: tma.tensor_descriptor,
    stages: gl.tuple,
    board: gl.tuple,
    staging: gl.shared_memory_descriptor,
    results: gl.tuple,
    n: gl.tensor,
    k: gl.tensor,
    HALF: gl.constexpr,
    V: Variant,
) -> None:
    a_ring, b_ring, full, free = stages
    half: gl.constexpr = V.block_m // 2
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, V.block_n, 16])
    out, source, bias, alpha, beta = results
    results = _aligned(out, V), _aligned(source, V), _aligned(bias, V), alpha, beta
    turn, slot, phase = 0, 0, 0
    group, row, column, end = _next_place(board, turn)
    while group >= 0:
        row += HALF * half
        if row < end:
            acc = gl.zeros([half, V.block_n], gl.float32, layout)
            for at in range(0, k, V.block_k):
                mbarrier.wait(full.index(slot), phase)
                if V.b_unit == 1:
                    b = b_ring.index(slot).reshape([V.block_k, V.block_n])
                else:
                    b = b_ring.index(slot).reshape([V.block_n, V.block_k]).permute([1, 0])
                a = a_ring.index(2 * slot + HALF).reshape([half, V.block_k])
                pending = hopper.warpgroup_mma(a, b, acc, is_async=True)
                acc = hopper.warpgroup_mma_wait(1, [pending])
                mbarrier.arrive(free.index(_before(slot, V.stages)), pred=at > 0)
                slot, phase = _advance(slot, phase, V.stages)
            total = hopper.warpgroup_mma_wait(0, [acc])
            mbarrier.arrive(free.index(_before(slot, V.stages)))
            _store(total, out_tma, staging, results, (group, row, column, end), n, 0, V)
        else:
            for _ in range(0, k, V.block_k):
                mbarrier.wait(full.index(slot), phase)
                _sync_warpgroup()
                mbarrier.arrive(free.index(slot))
                slot, phase = _advance(slot, phase, V.stages)
        turn += 1
        group, row, column, end = _next_place(board, turn)
    tma.store_wait(0)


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
        column = multiple(column, V.block_n) + FIRST
        layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])
        rows, columns = _indices(row, column, height, width, layout)
        piece = gl.convert_layout(acc, layout, assert_trivial=True)
        values = apply_epilogue(piece, results, group, rows, columns, end, n, V)
        buffer = staging.index(FIRST // width % 2)
        tma.store_wait(1)
        _sync_warpgroup()
        buffer.reshape([height, width]).store(values)
        hopper.fence_async_shared()
        _sync_warpgroup()
        tma.async_copy_shared_to_global(out_tma, ragged(row, end, column), buffer)


@gluon.jit
def _indices(
    row: gl.tensor, column: gl.tensor, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    rows = row + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))
    return rows, column + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))


@gluon.jit(
    do_not_specialize=[name for name in UNSPECIALISED if name[:2] not in ("a_", "b_") and name != "split_k"],
    do_not_specialize_on_alignment=("offs", "alpha", "beta"),
)
def specialised_kernel(
    out: gl.tensor,
    source: gl.tensor,
    bias: gl.tensor,
    alpha: gl.tensor,
    beta: gl.tensor,
    offs: gl.tensor,
    a_tma: tma.tensor_descriptor,
    b_tma: tma.tensor_descriptor,
    out_tma: tma.tensor_descriptor,
    tickets: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    groups: gl.tensor,
    row_tiles: gl.tensor,
    band: gl.tensor,
    out_0: gl.tensor,
    out_1: gl.tensor,
    source_0: gl.tensor,
    source_1: gl.tensor,
    bias_0: gl.tensor,
    bias_1: gl.tensor,
    offs_0: gl.tensor,
    alpha_0: gl.tensor,
    beta_0: gl.tensor,
    V: Variant,
) -> None:
    results = (
        (out, out_0, out_1),
        (source, source_0, source_1),
        (bias, bias_0, bias_1),
        (alpha, alpha_0),
        (beta, beta_0),
    )
    a_ring = _buffers(a_tma, 2 * V.stages)
    b_ring = _buffers(b_tma, V.stages)
    upper = _buffers(out_tma, 2)
    lower = _buffers(out_tma, 2)
    stage_full, stage_free = _ring(V.stages)
    place_full, place_free = _ring(_PLACES)
    stages = a_ring, b_ring, stage_full, stage_free
    board = gl.allocate_shared_memory(gl.int32, [_PLACES, 4], _FLAT), place_full, place_free
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (out_tma, stages, board, upper, results, n, k, 0, V)),
            (_multiply, (out_tma, stages, board, lower, results, n, k, 1, V)),
            (
                _load,
                (a_tma, b_tma, stages, board, (offs, offs_0, groups, m, n, k, row_tiles, band, tickets), V),
            ),
        ],
        [4, 1],
        [224, 56],
    )
    if V.groups > 0:
        rows, columns = _indices(0, 0, 16, 64, _ROWS_OF_16_BYTES)
        zero_rest(_aligned(results[0], V), gl.load(offs + (groups - 1) * offs_0), m, n, rows, columns, V)
