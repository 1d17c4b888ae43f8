"""The same contract as `grouped_kernel`, for MXFP4 weights and a few rows in each group.

A program takes a few strips of weights over all of K, with no pipeline to fill. Thousands of them share the
weights out evenly, and while some decode, the others wait for memory. A's rows must start on 16 bytes.
The grid is the column tiles by the most row tiles that any offsets can make.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tiletune.kernels.common.chaining import let_next_start, wait_for_previous
from tiletune.kernels.gemm.device.gate import gate_halves
from tiletune.kernels.gemm.device.matrices import block_of, matrix
from tiletune.kernels.gemm.device.mxfp4.warps import Weights, add_warps, grid, multiply, strips_of
from tiletune.kernels.gemm.device.schedule import count_row_tiles, filled_tile, read_groups
from tiletune.kernels.gemm.device.specialised.warpgroup import indices
from tiletune.kernels.gemm.device.store import apply_epilogue, fill_rest, within
from tiletune.kernels.gemm.device.types import UNSPECIALISED, Factor, Matrix, Output, Tile, Variant


@gluon.jit(do_not_specialize=UNSPECIALISED, do_not_specialize_on_alignment=("offs", "alpha", "beta"))
def direct_kernel(
    a: gl.tensor,
    b: gl.tensor,
    b_scales: gl.tensor,
    out: gl.tensor,
    source: gl.tensor,
    bias: gl.tensor,
    alpha: gl.tensor,
    beta: gl.tensor,
    offs: gl.tensor,
    row_index: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    groups: gl.tensor,
    row_tiles: gl.tensor,
    a_0: gl.tensor,
    b_0: gl.tensor,
    b_scales_0: gl.tensor,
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
    HALF_ATOM: gl.constexpr,
) -> None:
    output = Output(
        matrix(out, out_0, out_1, V.out_unit, V.out_align),
        n,
        matrix(source, source_0, source_1, V.out_unit, V.out_align),
        matrix(bias, bias_0, bias_1, V.out_unit, V.out_align),
        Factor(alpha, alpha_0),
        Factor(beta, beta_0),
    )
    warps: gl.constexpr = gl.num_warps()
    apart: gl.constexpr = V.per_output == 2 and not V.interleaved
    wait_for_previous(V.chained)
    let_next_start(V.chained)
    table = None
    if V.groups > 0:
        last = gl.load(offs + (groups - 1) * offs_0)
        lanes = gl.arange(0, V.lanes, gl.BlockedLayout([V.lanes // 32], [32], [warps], [0]))
        table = read_groups(offs, offs_0, lanes, groups, m, V)
        row_tiles, offsets_fall = count_row_tiles(table)
        last = gl.where(offsets_fall, -1, last)
    if gl.program_id(1) < row_tiles:
        tile = filled_tile(gl.program_id(1), gl.program_id(0), table, m, V)
        atom = strips_of(tile.column, n, V.block_n // 16, V.per_output, apart) * gl.cdiv(k, 64)
        group = tile.group.to(gl.int64)
        weights = Weights(b + group * b_0 + atom * 512, b_scales + group * b_scales_0 + atom * 32, k)
        if V.block_m == 16 and tile.end - tile.row > 8:
            _compute(Matrix(a, a_0, 1), row_index, weights, output, tile, 2, HALF_ATOM, V)
        else:
            _compute(Matrix(a, a_0, 1), row_index, weights, output, tile, 1, HALF_ATOM, V)
    if V.groups > 0 and (last < m) & (gl.program_id(1) == 0):
        down, across = indices(0, 0, 16, 64, gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0]))
        fill_rest(output.matrix, last, m, n, down, across, V)


@gluon.jit
def _compute(
    a: Matrix,
    row_index: gl.tensor,
    weights: Weights,
    output: Output,
    tile: Tile,
    BLOCKS: gl.constexpr,
    HALF_ATOM: gl.constexpr,
    V: Variant,
) -> None:
    """Two BLOCKS of eight rows take steps of half the depth, and so about as many registers as one."""
    depth: gl.constexpr = max(V.block_k // (64 * gl.num_warps() * BLOCKS), 1)
    rows: gl.tuple = ()
    ends: gl.tuple = ()
    for i in gl.static_range(BLOCKS):
        row = tile.row + 8 * i + grid(1)[1] % 32 // 4
        ends += (gl.where(row < tile.end, weights.k, 0),)
        if V.gathers:
            row = gl.load(row_index + row, mask=row < tile.end, other=0)
        rows += (a.pointer + row.to(gl.int64) * a.row_stride,)
    sums = multiply(weights, rows, ends, weights.k, gl.num_warps(), depth, HALF_ATOM)
    for i in gl.static_range(BLOCKS):
        sides = add_warps(sums[4 * i : 4 * i + 4], V.per_output, V.per_output == 2 and not V.interleaved)
        _store(sides, output, Tile(tile.group, tile.row + 8 * i, tile.column, tile.end), V)


@gluon.jit
def _store(sides: gl.tuple, output: Output, tile: Tile, V: Variant) -> None:
    layout: gl.constexpr = sides[0].type.layout
    rows, columns = indices(tile.row, tile.column, 8, sides[0].shape[1], layout)
    if V.per_output == 2:
        values = gate_halves(sides[0], sides[1], output, tile, columns, V)
    else:
        values = apply_epilogue(sides[0], output, tile, rows, columns, V)
    gl.store(
        block_of(output.matrix, rows, columns), values, mask=within(rows, columns, tile.end, output.n, V)
    )
