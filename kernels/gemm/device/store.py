"""From a tile's sums to the output: the epilogue, the store, and the rows of no group."""

import triton
import triton.language as tl

from tiletune.kernels.common.numerics import narrow, widen
from tiletune.kernels.epilogue.device import epilogue, read_factor
from tiletune.kernels.gemm.device.matrices import block_of, multiple
from tiletune.kernels.gemm.device.types import Matrix, Output, Tile, Variant


@triton.jit
def finish(acc: tl.tensor, output: Output, tile: Tile, V: Variant) -> None:
    rows = tile.row + tl.arange(0, acc.shape[0])
    if acc.numel > 16384:
        # A store goes through shared memory. By halves, it fits beside a full pipeline.
        halves = acc.reshape(acc.shape[0], 2, V.block_n // 2).permute(0, 2, 1).split()
        for i in tl.static_range(2):
            columns = tile.column + i * (V.block_n // 2) + tl.arange(0, V.block_n // 2)
            _store(halves[i], output, tile, rows, columns, V)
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
        _read_bias(output.bias, tile.group, columns, multiple(output.n, V.out_align)) if V.has_bias else None,
        V.activation,
    )
    return narrow(values, output.matrix.pointer.dtype.element_ty)


@triton.jit
def _read_bias(bias: Matrix, group: tl.tensor, columns: tl.tensor, n: tl.tensor) -> tl.tensor:
    pointers = bias.pointer + group.to(tl.int64) * bias.row_stride + columns.to(tl.int64) * bias.column_stride
    return widen(tl.load(pointers, mask=columns < n, other=0.0))[None, :]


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
