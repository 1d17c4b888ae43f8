"""From a tile's sums to the output: the epilogue, the store, and the rows of no group."""

import triton
import triton.language as tl

from tiletune.kernels.common.numerics import narrow
from tiletune.kernels.epilogue.device import epilogue, read_factor
from tiletune.kernels.gemm.device.gate import gate_halves, gate_pairs, halves, read_bias
from tiletune.kernels.gemm.device.matrices import block_of, multiple
from tiletune.kernels.gemm.device.types import Matrix, Output, Tile, Variant


@triton.jit
def finish(acc: tl.tensor, output: Output, tile: Tile, V: Variant) -> None:
    rows = tile.row + tl.arange(0, acc.shape[0])
    if V.per_output == 2:
        _store_gated(acc, output, tile, rows, V)
    elif acc.numel > 16384:
        # A store goes through shared memory. By halves, it fits beside a full pipeline.
        parts = halves(acc)
        for i in tl.static_range(2):
            columns = tile.column + i * (V.block_n // 2) + tl.arange(0, V.block_n // 2)
            _store(parts[i], output, tile, rows, columns, V)
    else:
        _store(acc, output, tile, rows, tile.column + tl.arange(0, V.block_n), V)


@triton.jit
def _store(
    acc: tl.tensor, output: Output, tile: Tile, rows: tl.tensor, columns: tl.tensor, V: Variant
) -> None:
    values = apply_epilogue(acc, output, tile, rows, columns, V)
    tl.store(
        block_of(output.matrix, rows, columns), values, mask=within(rows, columns, tile.end, output.n, V)
    )


@triton.jit
def _store_gated(acc: tl.tensor, output: Output, tile: Tile, rows: tl.tensor, V: Variant) -> None:
    columns = tile.column + tl.arange(0, V.block_n // 2)
    if V.in_pairs:
        values = gate_pairs(acc, output, tile, 2 * tile.column + tl.arange(0, V.block_n), V)
    else:
        gate, up = halves(acc)
        values = gate_halves(gate, up, output, tile, columns, V)
    tl.store(
        block_of(output.matrix, rows, columns), values, mask=within(rows, columns, tile.end, output.n, V)
    )


@triton.jit
def within(rows: tl.tensor, columns: tl.tensor, end: tl.tensor, n: tl.tensor, V: Variant) -> tl.tensor:
    return (rows < end)[:, None] & (columns < multiple(n, V.out_align))[None, :]


@triton.jit
def apply_epilogue(
    acc: tl.tensor, output: Output, tile: Tile, rows: tl.tensor, columns: tl.tensor, V: Variant
) -> tl.tensor:
    """What to store for these `rows` and `columns` of the tile, in the output's dtype."""
    values = epilogue(
        acc,
        read_factor(output.alpha.given, tile.group * output.alpha.stride, V.alpha_in_memory),
        read_factor(output.beta.given, tile.group * output.beta.stride, V.beta_in_memory),
        block_of(output.source, rows, columns) if V.has_source else None,
        within(rows, columns, tile.end, output.n, V),
        read_bias(output.bias, tile.group, columns, columns < multiple(output.n, V.out_align))
        if V.has_bias
        else None,
        V.activation,
    )
    return narrow(values, output.matrix.pointer.dtype.element_ty)


@triton.jit
def fill_rest(
    out: Matrix, last: tl.tensor, m: tl.tensor, n: tl.tensor, rows: tl.tensor, columns: tl.tensor, V: Variant
) -> None:
    """Zeroes the rows from `last` on, or makes every row NaN where `last` is negative.

    All programs share the work, in blocks of `rows` by `columns`.
    """
    value = no_group(last < 0, out.pointer.dtype.element_ty)
    last = tl.minimum(tl.maximum(last, 0), m)
    height: tl.constexpr = rows.shape[0]
    width: tl.constexpr = columns.shape[0]
    across = (n + (width - 1)) // width
    blocks = ((m - last + (height - 1)) // height).to(tl.int64) * across
    for block in range(tl.program_id(0).to(tl.int64), blocks, tl.num_programs(0)):
        down, right = last + block // across * height + rows, block % across * width + columns
        tl.store(block_of(out, down, right), value, mask=within(down, right, m, n, V))


@triton.jit
def no_group(offsets_fall: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """What a row of no group holds."""
    return narrow(tl.where(offsets_fall, float("nan"), 0.0), DTYPE)
