"""From a warpgroup's sums to the output, a part of the rows at a time; and the meeting of split-K slices."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from tiletune.kernels.gemm.device.gate import gate_halves
from tiletune.kernels.gemm.device.matrices import on_16_bytes, ragged
from tiletune.kernels.gemm.device.schedule import divide
from tiletune.kernels.gemm.device.specialised.loader import draw
from tiletune.kernels.gemm.device.specialised.renamed import sync_warpgroup, tma_store
from tiletune.kernels.gemm.device.specialised.warpgroup import indices
from tiletune.kernels.gemm.device.store import apply_epilogue
from tiletune.kernels.gemm.device.types import Output, Scratch, Tile, Variant

_IN_PAIRS = gl.constexpr(gl.BlockedLayout([1, 4, 2], [4, 8, 1], [4, 1, 1], [2, 1, 0]))


class Target(NamedTuple):
    """Two `staging` buffers take turns on the way to `tma`."""

    output: Output
    tma: tma.tensor_descriptor
    staging: gl.shared_memory_descriptor
    scratch: Scratch


@gluon.constexpr_function
def sums_layout(rows: int) -> gl.NVMMADistributedLayout:
    """Of 64 columns by `rows`."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, rows, 16])


@gluon.jit
def store(piece: gl.tensor, target: Target, tile: Tile, TURN: gl.constexpr, V: Variant) -> None:
    height: gl.constexpr = piece.shape[1]
    sums = piece.reshape([4, 2, 8, height]).permute([3, 0, 2, 1]).reshape([height, 64])
    if V.per_output == 2 and V.interleaved:
        sums, ups = sums.reshape([height, 32, 2]).split()
    elif V.per_output == 2:  # two warps hold the gates, and two the ups
        sums, ups = gl.convert_layout(sums.reshape([height, 2, 32]).permute([0, 2, 1]), _IN_PAIRS).split()
    layout: gl.constexpr = sums.type.layout
    rows, columns = indices(tile.row, tile.column, height, sums.shape[1], layout)
    if V.per_output == 2:
        values = gate_halves(sums, ups, target.output, tile, columns, V)
    else:
        values = apply_epilogue(sums, target.output, tile, rows, columns, V)
    buffer = target.staging.index(TURN % 2)
    tma.store_wait(1 if TURN > 0 else 0)
    sync_warpgroup()
    buffer.reshape([height, sums.shape[1]]).store(values)
    hopper.fence_async_shared()
    sync_warpgroup()
    tma_store(target.tma, ragged(tile.row, tile.end, tile.column), buffer)


@gluon.jit
def _partials(scratch: Scratch, HEIGHT: gl.constexpr, WHICH: gl.constexpr, V: Variant) -> gl.tensor:
    """Pointers to the first program's first part. A part lies in the order of the threads that hold it."""
    columns, rows = indices(0, 0, 64, HEIGHT, sums_layout(HEIGHT))
    places = (columns * 8)[:, None] + (rows // 8 * 512 + rows % 8)[None, :]
    return on_16_bytes(scratch.partials) + WHICH * 64 * V.block_m + places


@gluon.jit
def keep_slice(pieces: gl.tuple, scratch: Scratch, WHICH: gl.constexpr, V: Variant) -> None:
    own = _partials(scratch, pieces[0].shape[1], WHICH, V) + gl.program_id(0) * (V.block_m * V.block_n)
    for i in gl.static_range(len(pieces)):
        gl.store(own + i * 64 * pieces[0].shape[1], pieces[i])


@gluon.jit
def add_slices(target: Target, tile: Tile, slices: gl.tensor, WHICH: gl.constexpr, V: Variant) -> None:
    """Call it once this slice is kept. The last to arrive adds them all in order, and stores the result."""
    height: gl.constexpr = target.tma.block_type.shape[2]
    first = divide(gl.program_id(0), slices)[0] * slices
    sync_warpgroup()  # one thread counts, for the stores of all
    if draw(target.scratch.counters + first * (V.block_n // 64) + WHICH, slices, "acq_rel") == slices - 1:
        for row in range(0, gl.minimum(tile.end - tile.row, V.block_m), height):
            part = _partials(target.scratch, height, WHICH, V) + row * 64
            total = gl.zeros([64, height], gl.float32, sums_layout(height))
            for program in range(first, first + slices, 2):
                near = part + program * (V.block_m * V.block_n)
                total += gl.load(near, cache_modifier=".cg")
                far, has_far = near + V.block_m * V.block_n, program + 1 < first + slices
                total += gl.load(far, mask=has_far, other=0.0, cache_modifier=".cg")
            store(total, target, Tile(tile.group, tile.row + row, tile.column, tile.end), 0, V)
