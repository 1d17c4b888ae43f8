"""The same contract as `grouped_kernel`, for many rows.

One program stays on each multiprocessor. Its loader warp runs ahead of two warpgroups, so one tile's loads
overlap the last one's epilogue. It needs TMA for A (row-major), B and the output, 16-bit operands and K > 0.
With a `row_index`, the loader has four warps, which gather A's rows from `a`, and `a_tma` is None.
`narrow_tma` and `NARROW` describe B and the tile at half the width, for the end of N. The first may be None.
The first of `counters` is the loaders', and each tile that is split has two more.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from tiletune.kernels.common.chaining import let_next_start, wait_for_previous
from tiletune.kernels.gemm.device.specialised import gatherer, rings
from tiletune.kernels.gemm.device.specialised.loader import Tiles, load
from tiletune.kernels.gemm.device.specialised.rings import Stages
from tiletune.kernels.gemm.device.specialised.warpgroup import aligned, indices, multiply
from tiletune.kernels.gemm.device.store import fill_rest
from tiletune.kernels.gemm.device.types import UNSPECIALISED, Factor, Matrix, Output, Scratch, Variant

_ROWS_OF_16_BYTES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def buffers_for(of: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(of.dtype, [COUNT] + of.block_type.shape, of.layout)  # noqa: RUF005


@gluon.jit(do_not_specialize=UNSPECIALISED, do_not_specialize_on_alignment=("offs", "alpha", "beta"))
def specialised_kernel(
    out: gl.tensor,
    source: gl.tensor,
    bias: gl.tensor,
    alpha: gl.tensor,
    beta: gl.tensor,
    offs: gl.tensor,
    a: gl.tensor,
    row_index: gl.tensor,
    a_tma: tma.tensor_descriptor,
    b_tma: tma.tensor_descriptor,
    narrow_tma: tma.tensor_descriptor,
    out_tma: tma.tensor_descriptor,
    partials: gl.tensor,
    counters: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    groups: gl.tensor,
    row_tiles: gl.tensor,
    band: gl.tensor,
    split_k: gl.tensor,
    a_0: gl.tensor,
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
    NARROW: Variant,
) -> None:
    output = Output(
        Matrix(out, out_0, out_1),
        n,
        Matrix(source, source_0, source_1),
        Matrix(bias, bias_0, bias_1),
        Factor(alpha, alpha_0),
        Factor(beta, beta_0),
    )
    scratch = Scratch(partials, counters)
    work = Tiles(offs, offs_0, groups, m, n, k, row_tiles, band, split_k, counters)
    if V.gathers:
        layout: gl.constexpr = gl.NVMMASharedLayout(min(2 * V.block_k, 128), 16)
        a_ring = gl.allocate_shared_memory(b_tma.dtype, [2 * V.stages, V.block_m // 2, V.block_k], layout)
    else:
        a_ring = buffers_for(a_tma, 2 * V.stages)
    b_ring = buffers_for(b_tma, V.stages)
    upper = buffers_for(out_tma, 2)
    lower = buffers_for(out_tma, 2)
    full, free = rings.barriers(V.stages, 1 + 32 * gatherer.LOADER_WARPS if V.gathers else 1)
    stages, board = Stages(a_ring, b_ring, full, free), rings.new_board()
    hopper.fence_async_shared()
    wait_for_previous(V.chained)
    let_next_start(V.chained)
    left = gatherer.Gathered(Matrix(a, a_0, 1), row_index) if V.gathers else a_tma
    (offsets_fall,) = gl.warp_specialize(
        [
            (multiply, (out_tma, stages, board, upper, output, scratch, 0, V, narrow_tma, NARROW)),
            (multiply, (out_tma, stages, board, lower, output, scratch, 1, V, narrow_tma, NARROW)),
            (load, (left, b_tma, stages, board, work, V, narrow_tma, NARROW)),
        ],
        [4, gatherer.LOADER_WARPS if V.gathers else 1],
        [216, 72] if V.gathers else [224, 56],
    )
    if V.groups > 0:
        fill_rows_left(output, work, offsets_fall, V)


@gluon.jit
def fill_rows_left(output: Output, work: Tiles, offsets_fall: gl.tensor, V: Variant) -> None:
    rows, columns = indices(0, 0, 16, 64, _ROWS_OF_16_BYTES)
    last = gl.where(offsets_fall, -1, gl.load(work.offs + (work.groups - 1) * work.offs_stride))
    fill_rest(aligned(output.matrix, V), last, work.m, work.n, rows, columns, V)
