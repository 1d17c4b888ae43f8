"""From a warpgroup's sums to the output, which may itself be FP8, in blocks of a row and 128 columns."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from tiletune.kernels.formats.device import largest_bits, over_scale, scale_for
from tiletune.kernels.gemm.device.gate import gate_halves, halves
from tiletune.kernels.gemm.device.matrices import block_at, multiple, ragged
from tiletune.kernels.gemm.device.specialised.loader import overhang
from tiletune.kernels.gemm.device.specialised.renamed import sync_warpgroup, tma_store
from tiletune.kernels.gemm.device.specialised.scaled.scales import Scales
from tiletune.kernels.gemm.device.specialised.warpgroup import indices
from tiletune.kernels.gemm.device.store import apply_epilogue
from tiletune.kernels.gemm.device.types import Output, Tile, Variant

HEIGHT = gl.constexpr(64)  # of a piece


@gluon.constexpr_function
def sums_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32])


@gluon.jit
def in_layout(blocks: gl.tuple) -> gl.tuple:
    return [gl.convert_layout(block, sums_layout(block.shape[1]), assert_trivial=True) for block in blocks]


class Results(NamedTuple):
    """Where the values are FP8, `output.matrix` is their scales, so that the epilogue leaves them in f32."""

    output: Output
    descriptor: tma.tensor_descriptor
    staging: gl.shared_memory_descriptor


@gluon.jit
def store(
    sums: gl.tuple, results: Results, scales: Scales, tile: Tile, FIRST: gl.constexpr, V: Variant
) -> None:
    """Halves the sums until a part fits the staging buffer.

    `sums` is one block, or those of the gates and of their ups. It starts at the tile's column FIRST.
    """
    width: gl.constexpr = sums[0].shape[1]
    if width > results.descriptor.block_type.shape[3]:
        parts = [halves(block) for block in sums]
        store([part[0] for part in parts], results, scales, tile, FIRST, V)
        store([part[1] for part in parts], results, scales, tile, FIRST + width // 2, V)
    else:
        # What was read left of the tile wraps round to the right of N, where nothing is stored.
        inside = FIRST - overhang(tile.column, results.output.n, V) & V.block_n // V.per_output - 1
        column = multiple(tile.column + inside, width)
        rows, columns = indices(tile.row, column, HEIGHT, width, sums_layout(width))
        sums = in_layout(sums)
        if V.b_scale_k == 0:
            sums = _by_columns(sums, scales, tile.group, columns, results.output.n, V)
        if V.per_output == 2:
            values = gate_halves(sums[0], sums[1], results.output, tile, columns, V)
        else:
            values = apply_epilogue(sums[0], results.output, tile, rows, columns, V)
        if results.descriptor.dtype.is_fp8():
            values = _quantize(values, results.output, rows, tile.end, column)
        tma.store_wait(0)
        sync_warpgroup()
        results.staging.reshape(values.shape).store(values)
        hopper.fence_async_shared()
        sync_warpgroup()
        tma_store(results.descriptor, ragged(tile.row, tile.end, column), results.staging)


@gluon.jit
def _by_columns(
    sums: gl.tuple, scales: Scales, group: gl.tensor, columns: gl.tensor, n: gl.tensor, V: Variant
) -> gl.tuple:
    own = gl.minimum(columns, n - 1)
    scaled: gl.tuple = ()
    for side in gl.static_range(len(sums)):
        blocks = block_at(2 * own + side if V.interleaved else own + side * n, V.b_scale_n)
        factors = gl.load(scales.b.pointer + (group * scales.group_stride + blocks * scales.b.column_stride))
        scaled += (sums[side] * factors[None, :],)
    return scaled


@gluon.jit
def _quantize(
    values: gl.tensor, output: Output, rows: gl.tensor, end: gl.tensor, column: gl.tensor
) -> gl.tensor:
    """Stores the scales of one block of each row."""
    scales = scale_for(largest_bits(values, 1))
    block, to = column // values.shape[1], output.matrix
    places = to.pointer + block.to(gl.int64) * to.column_stride + rows.to(gl.int64) * to.row_stride
    gl.store(places, scales, mask=(rows < end) & (column < output.n))
    return over_scale(values, scales[:, None]).to(gl.float8e4nv)
