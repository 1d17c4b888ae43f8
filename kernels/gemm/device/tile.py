"""One output tile: the main loop, the sum over split-K slices, and the epilogue.

`a`, `b`, `out` and `source` are `matrix` tuples. `place` is what `locate` returns.
"""

import triton
import triton.language as tl

from tiletune.kernels.common.numerics import INTERPRETING, narrow, widen
from tiletune.kernels.epilogue.device import epilogue, read_factor
from tiletune.kernels.gemm.device import counter
from tiletune.kernels.gemm.device.tiles import block_of, multiple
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
    """`splitting` is the scratch for partial sums, the counters, this tile, this slice and the slice count."""
    steps = tl.cdiv(operands[3], V.block_k)
    if V.split:
        partials, counters, tile, part, parts = splitting
        peeked = counter.peek(counters + tile)
        acc = _multiply(operands, a_tma, b_tma, place, steps * part // parts, steps * (part + 1) // parts, V)
        counter.join(counters + tile, peeked)
        rows, columns = tl.arange(0, V.block_m), tl.arange(0, V.block_n)
        partials += tile.to(tl.int64) * parts * (V.block_m * V.block_n)
        partials += rows[:, None] * V.block_n + columns[None, :]
        inside = (rows < place[3] - place[1])[:, None]
        tl.store(partials + part * (V.block_m * V.block_n), acc, mask=inside)
        tl.debug_barrier()  # one thread counts, for the stores of all
        if counter.count(counters + tile, parts, "acq_rel") == parts - 1:
            _finish(_sum_slices(partials, inside, parts, V), results, place, operands[2], V)
    else:
        _finish(_multiply(operands, a_tma, b_tma, place, 0, steps, V), results, place, operands[2], V)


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
    """Sums steps `first` to `last` of K. TMA may read the next group's rows: they feed rows that nobody stores."""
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
            left = a_tma.load([row, at])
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
def _sum_slices(partials: tl.tensor, inside: tl.tensor, parts: tl.tensor, V: Variant) -> tl.tensor:
    """Always in the same order, whichever program does it, so results repeat bit for bit."""
    size: tl.constexpr = V.block_m * V.block_n
    in_flight: tl.constexpr = (
        16 if size <= 1024 else 8 if size <= 2048 else 4 if size <= 4096 else 2 if size <= 8192 else 1
    )
    total = tl.zeros((V.block_m, V.block_n), tl.float32)
    for first in range(0, parts, in_flight):
        for i in tl.static_range(in_flight):
            mask = inside & (first + i < parts)
            total += tl.load(partials + (first + i) * size, mask=mask, other=0.0, cache_modifier=".cg")
    return total


@triton.jit
def _finish(
    acc: tl.tensor,
    results: tl.tuple,
    place: tl.tuple,
    n: tl.tensor,
    V: Variant,
) -> None:
    group, row, column, end = place
    rows = row + tl.arange(0, V.block_m)
    if V.block_m * V.block_n > 16384:
        # A store goes through shared memory. By halves, it fits beside a full pipeline.
        halves = acc.reshape(V.block_m, 2, V.block_n // 2).permute(0, 2, 1).split()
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
def zero_rest(
    out: tl.tuple,
    last: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    V: Variant,
) -> None:
    """Zeroes the rows from `last` on. All programs share the work, in blocks of `rows` by `columns`."""
    last = tl.minimum(tl.maximum(last, 0), m)
    height: tl.constexpr = rows.shape[0]
    width: tl.constexpr = columns.shape[0]
    across = (n + (width - 1)) // width
    blocks = ((m - last + (height - 1)) // height).to(tl.int64) * across
    for block in range(tl.program_id(0).to(tl.int64), blocks, tl.num_programs(0)):
        down, right = last + block // across * height + rows, block % across * width + columns
        tl.store(block_of(out, down, right), 0.0, mask=within(down, right, m, n, V))
