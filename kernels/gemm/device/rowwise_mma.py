"""The same contract as `rowwise_kernel`, for FP8 operands that run along K, in blocks that 128 divides.

Widening and multiplying each weight takes nearly as long as memory does to bring it. So here a warp hands 16
columns at a time to `mma.sync`, straight from its loads, and ignores seven of the result's eight rows. Blocks
are runs of 128 along K, which the warps share out, by columns, by places in a run.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from tiletune.kernels.gemm.device.matrices import block_at, block_of, matrix, multiple
from tiletune.kernels.gemm.device.rowwise import group_of
from tiletune.kernels.gemm.device.rowwise_fp8 import PREFETCH
from tiletune.kernels.gemm.device.specialised.warpgroup import indices
from tiletune.kernels.gemm.device.store import apply_epilogue, no_group, within
from tiletune.kernels.gemm.device.types import (
    UNSPECIALISED,
    Factor,
    Matrix,
    Operand,
    Output,
    Product,
    Tile,
    Variant,
)

_RUN = gl.constexpr(128)


@gluon.jit(do_not_specialize=UNSPECIALISED, do_not_specialize_on_alignment=("offs", "alpha", "beta"))
def rowwise_mma_kernel(
    a: gl.tensor,
    b: gl.tensor,
    out: gl.tensor,
    source: gl.tensor,
    bias: gl.tensor,
    alpha: gl.tensor,
    beta: gl.tensor,
    offs: gl.tensor,
    row_index: gl.tensor,
    a_scales: gl.tensor,
    b_scales: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    groups: gl.tensor,
    wave: gl.tensor,
    a_0: gl.tensor,
    a_1: gl.tensor,
    b_0: gl.tensor,
    b_1: gl.tensor,
    b_2: gl.tensor,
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
    V: Variant,
) -> None:
    output = Output(
        matrix(out, out_0, out_1, V.out_unit, V.out_align),
        n,
        matrix(source, source_0, source_1, V.out_unit, V.out_align),
        matrix(bias, bias_0, bias_1, V.out_unit, V.out_align),
        Factor(alpha, alpha_0),
        Factor(beta, beta_0),
    )
    row = gl.program_id(0)
    column = (gl.program_id(2) * gl.num_programs(1) + gl.program_id(1)) * V.block_n
    group = row * 0
    if V.groups > 0:
        lanes = gl.arange(0, V.lanes, gl.BlockedLayout([V.lanes // 32], [32], [gl.num_warps()], [0]))
        group = group_of(row, offs, offs_0, groups, lanes, V)
    own, read = gl.minimum(group, groups - 1), gl.load(row_index + row) if V.gathers else row
    of_a = Matrix(a_scales + block_at(read, V.a_scale_m).to(gl.int64) * a_scales_0, 0, a_scales_1)
    of_b = Matrix(b_scales + own.to(gl.int64) * b_scales_0, b_scales_1, b_scales_2)
    left = Operand(Matrix(a + read.to(gl.int64) * multiple(a_0, 16), 0, 1), None, None, of_a)
    right = Operand(Matrix(b + own.to(gl.int64) * multiple(b_0, 16), 1, multiple(b_2, 16)), None, None, of_b)
    sums = _multiply(Product(left, right, n, multiple(k, 16)), column, wave, V).permute(1, 0)
    layout: gl.constexpr = sums.type.layout
    rows, columns = indices(row, column, 8, V.block_n, layout)
    places, inside = block_of(output.matrix, rows, columns), within(rows, columns, row + 1, n, V)
    if group < groups:
        gl.store(
            places, apply_epilogue(sums, output, Tile(group, row, column, row + 1), rows, columns, V), inside
        )
    else:
        gl.store(places, no_group(group > groups, out.dtype.element_ty), inside)


@gluon.jit
def _multiply(product: Product, column: gl.tensor, wave: gl.tensor, V: Variant) -> gl.tensor:
    """Columns by eight copies of the row."""
    a, b, n, k = product.a, product.b, product.n, product.k
    runs: gl.constexpr = V.block_k // _RUN
    sums: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1, 1], [1, 16, 8])
    left: gl.constexpr = gl.DotOperandLayout(0, sums, 16)
    right: gl.constexpr = gl.DotOperandLayout(1, sums, 16)
    b_depth = _along(runs, 0, left) * _RUN + _along(_RUN, 2, left)
    a_depth = _along(runs, 0, right) * _RUN + _along(_RUN, 1, right) + _along(8, 2, right) * 0
    columns = gl.minimum(column + _along(V.block_n, 1, left), n - 1)
    weights = b.matrix.pointer + columns.to(gl.int64) * b.matrix.column_stride + b_depth
    scaled = gl.minimum(
        column if V.b_scale_n % V.block_n == 0 else column + _along(V.block_n, 1, sums), n - 1
    )
    of_columns = b.scales.pointer + block_at(scaled, V.b_scale_n).to(gl.int64) * b.scales.column_stride
    zeros = gl.zeros([runs, V.block_n, 8], gl.float32, sums)
    acc = zeros
    gl.assume(k > 0)
    for at in range(0, k, V.block_k):
        block = gl.load(weights + at, mask=b_depth < k - at, other=0.0)
        values = gl.load(a.matrix.pointer + at + a_depth, mask=a_depth < k - at, other=0.0)
        starts = at + _along(runs, 0, sums) * _RUN
        of_a = a.scales.pointer + block_at(starts, V.a_scale_k).to(gl.int64) * a.scales.column_stride
        of_b = of_columns + block_at(starts, V.b_scale_k).to(gl.int64) * b.scales.row_stride
        factors = gl.load(of_a, mask=starts < k, other=0.0) * gl.load(of_b, mask=starts < k, other=0.0)
        if wave is not None:
            _prefetch(product, at, column, wave, V)
        acc += mma_v2(block, values, zeros) * factors
    return gl.sum(acc, 0)


@gluon.jit
def _prefetch(product: Product, at: gl.tensor, column: gl.tensor, wave: gl.tensor, V: Variant) -> None:
    """The next step's weights. After a program's last comes the first of one `wave` columns on."""
    runs: gl.constexpr = V.block_k // _RUN
    b, is_last = product.b.matrix, product.k - at <= V.block_k
    lines = gl.arange(0, V.block_n * runs, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    starts = lines % runs * _RUN + gl.where(is_last, 0, at + V.block_k)
    columns = column + lines // runs + gl.where(is_last, wave, 0)
    places = (b.pointer + columns.to(gl.int64) * b.column_stride + starts).to(gl.int64)
    wanted = ((starts < product.k) & (columns < product.n)).to(gl.int32)
    gl.inline_asm_elementwise(PREFETCH, "=r,l,r", [places, wanted], gl.int32, False, 1)


@gluon.jit
def _along(SIZE: gl.constexpr, SIDE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Counts along one side of three."""
    if SIDE == 0:
        counts = gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif SIDE == 1:
        counts = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        counts = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    return counts
