"""The same contract as `stacked_kernel`, for many tiles.

One program stays on each multiprocessor, with a loader and two warpgroups. It needs 16-bit operands, and TMA
for them and the output. With `offs`, K must be the slower dimension of both operands, where a descriptor can
end it at any place. A gathered operand's descriptor only gives its blocks their shape.
An `alpha` of 1 is None.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from tiletune.kernels.gemm.device.specialised import rings
from tiletune.kernels.gemm.device.specialised.kernel import buffers_for
from tiletune.kernels.gemm.device.specialised.rings import Stages
from tiletune.kernels.gemm.device.specialised.stacked.loader import GATHERING_WARPS, Source, Tiles, load
from tiletune.kernels.gemm.device.specialised.stacked.warpgroup import Result, multiply
from tiletune.kernels.gemm.device.stacked import ANY_ALIGNMENT, STACK_UNSPECIALISED
from tiletune.kernels.gemm.device.types import Factor, Matrix, Output, Variant


@gluon.jit(do_not_specialize=STACK_UNSPECIALISED, do_not_specialize_on_alignment=ANY_ALIGNMENT)
def specialised_stacked_kernel(
    a: gl.tensor,
    b: gl.tensor,
    out: gl.tensor,
    source: gl.tensor,
    bias: gl.tensor,
    alpha: gl.tensor,
    beta: gl.tensor,
    offs: gl.tensor,
    a_index: gl.tensor,
    b_index: gl.tensor,
    a_tma: tma.tensor_descriptor,
    b_tma: tma.tensor_descriptor,
    out_tma: tma.tensor_descriptor,
    counters: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    groups: gl.tensor,
    band: gl.tensor,
    a_2: gl.tensor,
    b_1: gl.tensor,
    source_0: gl.tensor,
    source_1: gl.tensor,
    source_2: gl.tensor,
    bias_0: gl.tensor,
    bias_1: gl.tensor,
    offs_0: gl.tensor,
    alpha_0: gl.tensor,
    beta_0: gl.tensor,
    V: Variant,
    BUFFERS: gl.constexpr,
) -> None:
    gathers: gl.constexpr = a_index is not None or b_index is not None
    output = Output(
        Matrix(out, n, 1),  # it is written through `out_tma`
        n,
        Matrix(source, source_1, source_2),
        Matrix(bias, bias_0, bias_1),
        Factor(alpha, alpha_0),
        Factor(beta, beta_0),
    )
    work = Tiles(offs, offs_0, groups, m, n, k, band, counters)
    a_ring = buffers_for(a_tma, 2 * V.stages)
    b_ring = buffers_for(b_tma, V.stages)
    upper = Result(out_tma, buffers_for(out_tma, BUFFERS), output, source_0)
    lower = Result(out_tma, buffers_for(out_tma, BUFFERS), output, source_0)
    full, free = rings.barriers(V.stages, 1 + 32 * GATHERING_WARPS if gathers else 1)
    stages, board = Stages(a_ring, b_ring, full, free), rings.new_board()
    left, right = Source(a_tma, a, a_2, a_index), Source(b_tma, b, b_1, b_index)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (multiply, (upper, stages, board, 0, V)),
            (multiply, (lower, stages, board, 1, V)),
            (load, (left, right, stages, board, work, V)),
        ],
        [4, GATHERING_WARPS if gathers else 1],
        [216, 72] if gathers else [224, 56],
    )
