"""The portable kernel for grouped and dense GEMMs.

out[rows of g] = epilogue(a[rows of g] @ b[g]). A dense GEMM is one group, and has no `offs`. An operand
is read through its TMA descriptor where it has one. `partials` and `counters` are scratch for split-K.
`row_tiles` is the most that any offsets can make; the grid covers that, or is persistent.
The first `idle` programs of a tiled grid get no tile. A persistent grid splits only the tiles of its last,
part-filled wave.
"""

import triton
import triton.language as tl

from tiletune.kernels.gemm.device.prefetch import prefetch_descriptor, prefetch_start
from tiletune.kernels.gemm.device.tile import compute_tile, fill_rest
from tiletune.kernels.gemm.device.tiles import (
    count_row_tiles,
    divide,
    locate,
    matrix,
    read_groups,
    split_last_wave,
    weights_of,
)
from tiletune.kernels.gemm.device.variant import UNSPECIALISED, Variant


@triton.jit(do_not_specialize=UNSPECIALISED, do_not_specialize_on_alignment=("offs", "alpha", "beta"))
def grouped_kernel(
    # `_prefetch_descriptors` counts on this function's name, and on these two being first.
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
    V: Variant,
) -> None:
    results = (
        matrix(out, out_0, out_1, V.out_unit, V.out_align),
        matrix(source, source_0, source_1, V.out_unit, V.out_align),
        matrix(bias, bias_0, bias_1, V.out_unit, V.out_align),
        (alpha, alpha_0),
        (beta, beta_0),
    )
    table = None
    if V.groups > 0:
        last = tl.load(offs + (groups - 1) * offs_0)  # first, to set the offsets on their way
        if V.prefetch:
            _prefetch_descriptors(b_tma, a_tma)
            prefetch_start(b, groups, n, k, prefetched_k, tl.program_id(0), V.b_unit == 0)
            # From the other end of the grid, so that the first programs do not get the most of both.
            prefetch_start(a, 1, m, k, prefetched_k, tl.num_programs(0) - 1 - tl.program_id(0), V.a_unit == 1)
            tl.debug_barrier()  # or ptxas puts these after the wait for the offsets
        table = read_groups(offs, offs_0, tl.arange(0, V.lanes), groups, m, V)
        row_tiles, offsets_fall = count_row_tiles(table)
        last = tl.where(offsets_fall, -1, last)
    column_tiles = tl.cdiv(n, V.block_n)
    operands = matrix(a, a_0, a_1, V.a_unit, V.a_align), (b, b_0, b_1, b_2), n, k

    # Whole waves of whole tiles come first, where the kernel is persistent. Only what is left is split.
    done, parts = 0, split_k if V.pieces > 0 else 1
    if V.schedule == "persistent":
        done = row_tiles * column_tiles
        if V.pieces > 0:
            done, parts = split_last_wave(done, parts)
        # Flattened, the next tile's loads overlap this one's epilogue.
        for whole in tl.range(tl.program_id(0), done, tl.num_programs(0), flatten=True):
            at = locate(divide(whole, column_tiles), table, m, column_tiles, band, V)
            _work(at, operands, a_tma, b_tma, results, None, V)
    if V.pieces > 0 or V.schedule == "tiled":
        tile, part = divide(tl.program_id(0) - idle, parts)
        down, across = divide(done + tile, column_tiles)
        if (tl.program_id(0) >= idle) & (down < row_tiles):
            place = locate((down, across), table, m, column_tiles, band, V)
            if V.pieces > 0:
                _work(place, operands, a_tma, b_tma, results, (partials, counters, tile, part, parts), V)
            else:
                _work(place, operands, a_tma, b_tma, results, None, V)

    if V.groups > 0 and last < m:
        fill_rest(results[0], last, m, n, tl.arange(0, 16), tl.arange(0, 64), V)


@triton.jit
def _prefetch_descriptors(b_tma: tl.tensor_descriptor, a_tma: tl.tensor_descriptor) -> None:
    """B's descriptor is seven parameters in PTX: itself, three sizes and three strides."""
    if b_tma is not None or a_tma is not None:
        prefetch_descriptor("grouped_kernel_param_0")
    if b_tma is not None and a_tma is not None:
        prefetch_descriptor("grouped_kernel_param_7")


@triton.jit
def _work(
    place: tl.tuple,
    operands: tl.tuple,
    a_tma: tl.tensor_descriptor,
    b_tma: tl.tensor_descriptor,
    results: tl.tuple,
    splitting: tl.tuple,
    V: Variant,
) -> None:
    a, b, n, k = operands
    compute_tile((a, weights_of(b, place[0], V), n, k), a_tma, b_tma, results, splitting, place, V)
