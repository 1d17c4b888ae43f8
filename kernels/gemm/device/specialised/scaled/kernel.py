"""The same contract as `specialised_kernel`, for FP8 operands that both run along K, in steps of 128.

One more warp brings their scales. With `out_scales`, the output is FP8 too, in blocks of a row and 128
columns, and rows of no group are left unwritten.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from tiletune.kernels.common.chaining import let_next_start, wait_for_previous
from tiletune.kernels.gemm.device.specialised import gatherer, rings
from tiletune.kernels.gemm.device.specialised.kernel import buffers_for, fill_rows_left
from tiletune.kernels.gemm.device.specialised.loader import Tiles, load
from tiletune.kernels.gemm.device.specialised.rings import Stages
from tiletune.kernels.gemm.device.specialised.scaled.scales import Scales, fetch, new_ring
from tiletune.kernels.gemm.device.specialised.scaled.store import Results
from tiletune.kernels.gemm.device.specialised.scaled.warpgroup import multiply
from tiletune.kernels.gemm.device.types import UNSPECIALISED, Factor, Matrix, Output, Scratch, Variant


@gluon.jit(
    do_not_specialize=(*UNSPECIALISED, "out_scales_0", "out_scales_1"),
    do_not_specialize_on_alignment=("offs", "alpha", "beta", "a_scales", "b_scales"),
)
def scaled_kernel(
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
    out_tma: tma.tensor_descriptor,
    a_scales: gl.tensor,
    b_scales: gl.tensor,
    out_scales: gl.tensor,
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
    a_scales_0: gl.tensor,
    a_scales_1: gl.tensor,
    b_scales_0: gl.tensor,
    b_scales_1: gl.tensor,
    b_scales_2: gl.tensor,
    out_scales_0: gl.tensor,
    out_scales_1: gl.tensor,
    V: Variant,
) -> None:
    output = Output(
        Matrix(out, out_0, out_1) if out_scales is None else Matrix(out_scales, out_scales_0, out_scales_1),
        n,
        Matrix(source, source_0, source_1),
        Matrix(bias, bias_0, bias_1),
        Factor(alpha, alpha_0),
        Factor(beta, beta_0),
    )
    of_a, of_b = Matrix(a_scales, a_scales_0, a_scales_1), Matrix(b_scales, b_scales_1, b_scales_2)
    scales, scratch = Scales(of_a, of_b, b_scales_0), Scratch(partials, counters)
    work = Tiles(offs, offs_0, groups, m, n, k, row_tiles, band, split_k, counters)
    if V.gathers:
        layout: gl.constexpr = gl.NVMMASharedLayout(128, 8)
        a_ring = gl.allocate_shared_memory(b_tma.dtype, [2 * V.stages, V.block_m // 2, V.block_k], layout)
    else:
        a_ring = buffers_for(a_tma, 2 * V.stages)
    b_ring = buffers_for(b_tma, V.stages)
    upper = Results(output, out_tma, buffers_for(out_tma, 1).index(0))
    lower = Results(output, out_tma, buffers_for(out_tma, 1).index(0))
    ring = new_ring(V)
    full, free = rings.barriers(V.stages, 33 + 32 * gatherer.WARPS if V.gathers else 33)
    stages, board = Stages(a_ring, b_ring, full, free), rings.new_board(4 if V.gathers else 3)
    hopper.fence_async_shared()
    wait_for_previous(V.chained)
    let_next_start(V.chained)
    if V.gathers:
        (offsets_fall,) = gl.warp_specialize(
            [
                (multiply, (upper, stages, ring, board, scales, scratch, 0, V)),
                (multiply, (lower, stages, ring, board, scales, scratch, 1, V)),
                (load, (a_tma, b_tma, stages, board, work, V, None, None)),
                (fetch, (scales, row_index, n, k, ring, stages, board, V)),
                (gatherer.gather, (Matrix(a, a_0, 1), row_index, k, stages, board, V)),
            ],
            [4, 1, 1, gatherer.WARPS],
            [224, 56, 56, 56],
        )
    else:
        (offsets_fall,) = gl.warp_specialize(
            [
                (multiply, (upper, stages, ring, board, scales, scratch, 0, V)),
                (multiply, (lower, stages, ring, board, scales, scratch, 1, V)),
                (load, (a_tma, b_tma, stages, board, work, V, None, None)),
                (fetch, (scales, row_index, n, k, ring, stages, board, V)),
            ],
            [4, 1, 1],
            [224, 56, 56],
        )
    if V.groups > 0 and out_scales is None:
        fill_rows_left(output, work, offsets_fall, V)
