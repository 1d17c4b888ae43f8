"""The same contract as `grouped_kernel`, for MXFP4 weights and many rows.

One program stays on each multiprocessor. Its loader warp runs ahead of a warpgroup for every 64 of a tile's
columns. It needs TMA for A (row-major) and the output, and K > 0. Without split-K, `counters` is the
loaders' one. With it, each program has one for each warpgroup.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from tiletune.kernels.common.chaining import let_next_start, wait_for_previous
from tiletune.kernels.gemm.device.mxfp4.loader import Sources, Stages, load
from tiletune.kernels.gemm.device.mxfp4.warpgroup import multiply
from tiletune.kernels.gemm.device.specialised import rings
from tiletune.kernels.gemm.device.specialised.kernel import buffers_for
from tiletune.kernels.gemm.device.specialised.loader import Tiles
from tiletune.kernels.gemm.device.specialised.warpgroup import aligned, indices
from tiletune.kernels.gemm.device.store import fill_rest
from tiletune.kernels.gemm.device.types import UNSPECIALISED, Factor, Matrix, Output, Scratch, Variant


@gluon.jit(do_not_specialize=UNSPECIALISED, do_not_specialize_on_alignment=("offs", "alpha", "beta"))
def staged_kernel(
    out: gl.tensor,
    source: gl.tensor,
    bias: gl.tensor,
    alpha: gl.tensor,
    beta: gl.tensor,
    offs: gl.tensor,
    a_tma: tma.tensor_descriptor,
    b_tma: tma.tensor_descriptor,
    scales_tma: tma.tensor_descriptor,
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
    output = Output(
        Matrix(out, out_0, out_1),
        n,
        Matrix(source, source_0, source_1),
        Matrix(bias, bias_0, bias_1),
        Factor(alpha, alpha_0),
        Factor(beta, beta_0),
    )
    scratch, sources = Scratch(partials, counters), Sources(a_tma, b_tma, scales_tma)
    work = Tiles(offs, offs_0, groups, m, n, k, row_tiles, band, split_k, counters)
    warpgroups: gl.constexpr = V.block_n // 64
    blocks: gl.constexpr = V.stages * V.block_n // 16 // b_tma.block_type.shape[1]
    a = buffers_for(a_tma, V.stages * V.block_m * V.block_k // a_tma.block_type.numel)
    codes, scales = buffers_for(b_tma, blocks), buffers_for(scales_tma, blocks)
    first, second = buffers_for(out_tma, 2), buffers_for(out_tma, 2)
    full, free = rings.barriers(V.stages, 1, warpgroups)
    stages, board = Stages(a, codes, scales, full, free), rings.new_board(warpgroups)
    hopper.fence_async_shared()
    wait_for_previous(V.chained)
    let_next_start(V.chained)
    if warpgroups == 4:
        third, fourth = buffers_for(out_tma, 2), buffers_for(out_tma, 2)
        (offsets_fall,) = gl.warp_specialize(
            [
                (multiply, (out_tma, stages, board, first, output, scratch, 0, V)),
                (multiply, (out_tma, stages, board, second, output, scratch, 1, V)),
                (multiply, (out_tma, stages, board, third, output, scratch, 2, V)),
                (multiply, (out_tma, stages, board, fourth, output, scratch, 3, V)),
                (load, (sources, stages, board, work, V)),
            ],
            [4, 4, 4, 1],
            [112, 112, 112, 32],  # with fewer than 112, ptxas waits for each product in turn
        )
    else:
        (offsets_fall,) = gl.warp_specialize(
            [
                (multiply, (out_tma, stages, board, first, output, scratch, 0, V)),
                (multiply, (out_tma, stages, board, second, output, scratch, 1, V)),
                (load, (sources, stages, board, work, V)),
            ],
            [4, 1],
            [224, 56],
        )
    if V.groups > 0:
        rows, columns = indices(0, 0, 16, 64, gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
        last = gl.where(offsets_fall, -1, gl.load(offs + (groups - 1) * offs_0))
        fill_rest(aligned(output.matrix, V), last, m, n, rows, columns, V)
