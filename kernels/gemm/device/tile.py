"""One output tile: the main loop, the sum over split-K slices, and the epilogue.

`a`, `b`, `out` and `source` are `matrix` tuples. `place` is what `locate` returns.
"""

import triton
import triton.language as tl

from tiletune.kernels.common.numerics import INTERPRETING, narrow, widen
from tiletune.kernels.epilogue.device import epilogue, read_factor
from tiletune.kernels.gemm.device import slices
from tiletune.kernels.gemm.device.tiles import block_of, multiple, ragged, steps_of
from tiletune.kernels.gemm.device.variant import Variant


@triton.jit
def compute_tile(
    operands: tl.tuple,
    a_tma: tl.tensor_descriptor,
    b_tma: tl.tensor_descriptor,
    results: tl.tuple,
    splitting: tl.tuple,
    place: tl.tuple,
    V: Variant,
) -> None:
    """`splitting` is None, or the partial sums, the counters, this tile, its slice and the slice count."""
    steps = tl.cdiv(operands[3], V.block_k)
    if splitting is not None:
        partials, counters, tile, part, parts = splitting
        group, row, column, end = place
        first, last = steps_of(steps, part, parts)
        acc = _multiply(operands, a_tma, b_tma, place, first, last, V)
        partials += tile.to(tl.int64) * parts * (V.block_m * V.block_n)
        rows, columns = tl.arange(0, V.block_m)[:, None], tl.arange(0, V.block_n)[None, :]
        tl.store(partials + ((part * V.block_m + rows) * V.block_n + columns), acc, mask=rows < end - row)
        first, step = slices.meet(counters + tile, part, parts, V)
        height: tl.constexpr = V.block_m // V.pieces
        for piece in range(first, V.pieces, step):
            down = piece * height + tl.arange(0, height)[:, None]
            total = slices.add_up(partials + (down * V.block_n + columns), down < end - row, parts, V)
            finish(total, results, (group, row + piece * height, column, end), operands[2], V)
    else:
        finish(_multiply(operands, a_tma, b_tma, place, 0, steps, V), results, place, operands[2], V)


@triton.jit
def _multiply(
    operands: tl.tuple,
    a_tma: tl.tensor_descriptor,
    b_tma: tl.tensor_descriptor,
    place: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    V: Variant,
) -> tl.tensor:
    """Sums steps `first` to `last` of K. Rows past the tile's end read as zeros, which draw less power."""
    a, b, n, k = operands
    group, row, column, end = place
    rows, columns, depth = (
        row + tl.arange(0, V.block_m),
        column + tl.arange(0, V.block_n),
        tl.arange(0, V.block_k),
    )
    acc = tl.zeros((V.block_n, V.block_m) if V.swap else (V.block_m, V.block_n), tl.float32)
    for step in range(first, last):
        at = step * V.block_k
        if a_tma is None:
            a_k = multiple(k, V.a_align) if V.a_unit == 1 else k
            mask = (rows < end)[:, None] & (at + depth < a_k)[None, :]
            left = tl.load(block_of(a, rows, depth) + tl.cast(at, tl.int64) * a[2], mask=mask, other=0.0)
        elif V.a_unit == 1:
            left = a_tma.load(ragged(row, end, at)).reshape(V.block_m, V.block_k)
        else:
            left = a_tma.load([at, row]).T
        if b_tma is None:
            b_k = multiple(k, V.b_align) if V.b_unit == 0 else k
            b_n = multiple(n, V.b_align) if V.b_unit == 1 else n
            mask = (at + depth < b_k)[:, None] & (columns < b_n)[None, :]
            right = tl.load(block_of(b, depth, columns) + tl.cast(at, tl.int64) * b[1], mask=mask, other=0.0)
        elif V.b_unit == 1:
            right = b_tma.load([group, at, column]).reshape(V.block_k, V.block_n)
        else:
            right = b_tma.load([group, column, at]).reshape(V.block_n, V.block_k).T
        if INTERPRETING:
            left, right = widen(left), widen(right)
        if V.swap:
            acc = tl.dot(right.T, left.T, acc, input_precision="tf32" if V.tf32 else "ieee")
        else:
            acc = tl.dot(left, right, acc, input_precision="tf32" if V.tf32 else "ieee")
    return acc.T if V.swap else acc


@triton.jit
def finish(
    acc: tl.tensor,
    results: tl.tuple,
    place: tl.tuple,
    n: tl.tensor,
    V: Variant,
) -> None:
    group, row, column, end = place
    rows = row + tl.arange(0, acc.shape[0])
    if acc.numel > 16384:
        # A store goes through shared memory. By halves, it fits beside a full pipeline.
        halves = acc.reshape(acc.shape[0], 2, V.block_n // 2).permute(0, 2, 1).split()
        for i in tl.static_range(2):
            columns = column + i * (V.block_n // 2) + tl.arange(0, V.block_n // 2)
            _store(halves[i], results, group, rows, columns, end, n, V)
    else:
        _store(acc, results, group, rows, column + tl.arange(0, V.block_n), end, n, V)


@triton.jit
def _store(
    acc: tl.tensor,
    results: tl.tuple,
    group: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    end: tl.tensor,
    n: tl.tensor,
    V: Variant,
) -> None:
    values = apply_epilogue(acc, results, group, rows, columns, end, n, V)
    tl.store(block_of(results[0], rows, columns), values, mask=within(rows, columns, end, n, V))


@triton.jit
def within(rows: tl.tensor, columns: tl.tensor, end: tl.tensor, n: tl.tensor, V: Variant) -> tl.tensor:
    return (rows < end)[:, None] & (columns < multiple(n, V.out_align))[None, :]


@triton.jit
def apply_epilogue(
    acc: tl.tensor,
    results: tl.tuple,
    group: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    end: tl.tensor,
    n: tl.tensor,
    V: Variant,
) -> tl.tensor:
    """`results` is the output, the source, the bias, alpha and beta. A factor is a value and a stride."""
    out, source, bias, alpha, beta = results
    values = epilogue(
        acc,
        read_factor(alpha[0], group * alpha[1], V.alpha_in_memory),
        read_factor(beta[0], group * beta[1], V.beta_in_memory),
        block_of(source, rows, columns) if V.has_source else None,
        within(rows, columns, end, n, V),
        _read_bias(bias, group, columns, multiple(n, V.out_align)) if V.has_bias else None,
        V.activation,
    )
    return narrow(values, out[0].dtype.element_ty)


@triton.jit
def _read_bias(bias: tl.tuple, group: tl.tensor, columns: tl.tensor, n: tl.tensor) -> tl.tensor:
    pointers = bias[0] + group.to(tl.int64) * bias[1] + columns.to(tl.int64) * bias[2]
    return widen(tl.load(pointers, mask=columns < n, other=0.0))[None, :]


@triton.jit
def fill_rest(
    out: tl.tuple,
    last: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    V: Variant,
) -> None:
    """Zeroes the rows from `last` on, or makes every row NaN where `last` is negative.

    All programs share the work, in blocks of `rows` by `columns`.
    """
    value = no_group(last < 0, out[0].dtype.element_ty)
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
