"""The portable kernel for grouped and dense GEMMs.

out[rows of g] = epilogue(a[rows of g] @ b[g]). A dense GEMM is one group, and has no `offs`. An operand
is read through its TMA descriptor where it has one. `row_index` gathers the rows of A. A plain
operand has no scales.
`partials` and `counters` are scratch for split-K.
`row_tiles` is the most that any offsets can make; the grid covers that, or is persistent.
The first `idle` programs of a tiled grid get no tile. A persistent grid splits only the tiles of its last,
part-filled wave.
"""

import triton
import triton.language as tl

from tiletune.kernels.common.chaining import let_next_start, wait_for_previous
from tiletune.kernels.gemm.device.loop import compute_tile
from tiletune.kernels.gemm.device.matrices import matrix, scales_of, weights_of
from tiletune.kernels.gemm.device.prefetch import Prefetch, prefetch_descriptor, prefetch_start
from tiletune.kernels.gemm.device.schedule import (
    count_row_tiles,
    divide,
    locate,
    read_groups,
    split_last_wave,
)
from tiletune.kernels.gemm.device.store import fill_rest
from tiletune.kernels.gemm.device.types import (
    UNSPECIALISED,
    Factor,
    Matrix,
    Operand,
    Output,
    Product,
    Scratch,
    Slice,
    Variant,
)


@triton.jit(do_not_specialize=UNSPECIALISED, do_not_specialize_on_alignment=("offs", "alpha", "beta"))
def grouped_kernel(
    b_tma: tl.tensor_descriptor,
    a_tma: tl.tensor_descriptor,
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    offs: tl.tensor,
    row_index: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    groups: tl.tensor,
    row_tiles: tl.tensor,
    band: tl.tensor,
    split_k: tl.tensor,
    idle: tl.tensor,
    prefetched_k: tl.tensor,
    a_0: tl.tensor,
    a_1: tl.tensor,
    b_0: tl.tensor,
    b_1: tl.tensor,
    b_2: tl.tensor,
    out_0: tl.tensor,
    out_1: tl.tensor,
    source_0: tl.tensor,
    source_1: tl.tensor,
    bias_0: tl.tensor,
    bias_1: tl.tensor,
    offs_0: tl.tensor,
    alpha_0: tl.tensor,
    beta_0: tl.tensor,
    a_scales_0: tl.tensor,
    a_scales_1: tl.tensor,
    b_scales_0: tl.tensor,
    b_scales_1: tl.tensor,
    b_scales_2: tl.tensor,
    V: Variant,
    PREFETCH: Prefetch,
) -> None:
    output = Output(
        matrix(out, out_0, out_1, V.out_unit, V.out_align),
        n,
        matrix(source, source_0, source_1, V.out_unit, V.out_align),
        matrix(bias, bias_0, bias_1, V.out_unit, V.out_align),
        Factor(alpha, alpha_0),
        Factor(beta, beta_0),
    )
    wait_for_previous(V.chained)
    let_next_start(V.chained)
    table = None
    if V.groups > 0:
        last = tl.load(offs + (groups - 1) * offs_0)  # first, to set the offsets on their way
        if PREFETCH.operands:
            prefetch_descriptor(PREFETCH.b_descriptor)
            prefetch_descriptor(PREFETCH.a_descriptor)
            prefetch_start(b, groups, n, k, prefetched_k, tl.program_id(0), V.b_unit == 0)
            # From the other end of the grid, so that the first programs do not get the most of both.
            prefetch_start(a, 1, m, k, prefetched_k, tl.num_programs(0) - 1 - tl.program_id(0), V.a_unit == 1)
            tl.debug_barrier()  # or ptxas puts these after the wait for the offsets
        table = read_groups(offs, offs_0, tl.arange(0, V.lanes), groups, m, V)
        row_tiles, offsets_fall = count_row_tiles(table)
        last = tl.where(offsets_fall, -1, last)
    column_tiles = tl.cdiv(n, V.block_n // V.per_output)
    row_scales = None if a_scales is None else Matrix(a_scales, a_scales_0, a_scales_1)
    left = Operand(matrix(a, a_0, a_1, V.a_unit, V.a_align), a_tma, row_index, row_scales)
    weights = Matrix(b, b_1, b_2)
    scales = None if b_scales is None else Matrix(b_scales, b_scales_1, b_scales_2)

    # Whole waves of whole tiles come first, where the kernel is persistent. Only what is left is split.
    done, parts = 0, split_k if V.pieces > 0 else 1
    if V.schedule == "persistent":
        done = row_tiles * column_tiles
        if V.pieces > 0:
            done, parts = split_last_wave(done, parts)
        # Flattened, the next tile's loads overlap this one's epilogue.
        for number in tl.range(tl.program_id(0), done, tl.num_programs(0), flatten=True):
            whole = locate(number, table, m, column_tiles, band, V)
            own_scales = None if scales is None else scales_of(whole.group, scales, b_scales_0)
            own = Operand(weights_of(whole.group, weights, b_0, V), b_tma, None, own_scales)
            compute_tile(Product(left, own, n, k), output, whole, None, V)
    if V.pieces > 0 or V.schedule == "tiled":
        beyond, part = divide(tl.program_id(0) - idle, parts)
        down, _ = divide(done + beyond, column_tiles)
        if (tl.program_id(0) >= idle) & (down < row_tiles):
            tile = locate(done + beyond, table, m, column_tiles, band, V)
            right_scales = None if scales is None else scales_of(tile.group, scales, b_scales_0)
            right = Operand(weights_of(tile.group, weights, b_0, V), b_tma, None, right_scales)
            split = Slice(Scratch(partials, counters), beyond, part, parts) if V.pieces > 0 else None
            compute_tile(Product(left, right, n, k), output, tile, split, V)

    if V.groups > 0 and last < m:
        fill_rest(output.matrix, last, m, n, tl.arange(0, 16), tl.arange(0, 64), V)
