"""Passes over the sorted rows, for where the first GEMM does not do their work: the copy, and the gate."""

import triton
import triton.language as tl
from torch import Tensor

from tiletune.kernels.common.chaining import chain_options, let_next_start, wait_for_previous
from tiletune.kernels.common.launching import on_device
from tiletune.kernels.common.numerics import narrow, only_if, widen
from tiletune.kernels.common.step import Step
from tiletune.kernels.epilogue.device import activate, gated
from tiletune.kernels.gemm.problem import Gate

_ROWS, _COLUMNS = tl.constexpr(8), tl.constexpr(256)
_COPIED = tl.constexpr(1024)  # columns


@triton.jit
def _block(WIDTH: tl.constexpr) -> tl.tuple:
    """This program's rows, and its first column."""
    across: tl.constexpr = (WIDTH + _COLUMNS - 1) // _COLUMNS
    rows = (tl.program_id(0) // across).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    return rows[:, None], tl.program_id(0) % across * _COLUMNS


def _programs(rows: int, width: int) -> int:
    return triton.cdiv(rows, _ROWS.value) * triton.cdiv(width, _COLUMNS.value)


@triton.jit
def _copy(
    x: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    x_0: tl.tensor,
    x_1: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A token is read once, for all of its choices."""
    across: tl.constexpr = (WIDTH + _COPIED - 1) // _COPIED
    token = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * _COPIED + tl.arange(0, _COPIED)
    values = tl.load(x + token * x_0 + column.to(tl.int64) * x_1, mask=column < WIDTH)
    wait_for_previous(CHAINED)
    let_next_start(CHAINED)
    for choice in tl.range(TOP_K, loop_unroll_factor=max(1, min(TOP_K, 8))):
        row = tl.load(positions + token * TOP_K + choice).to(tl.int64)
        tl.store(out + row * WIDTH + column, values, mask=only_if(row >= 0, column < WIDTH))


@triton.jit(do_not_specialize=["count"])
def _activate(
    before: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    row, first = _block(WIDTH)
    column = first + tl.arange(0, _COLUMNS)[None, :]
    inside = (row < count) & (column < WIDTH)
    source = before + row * (2 * WIDTH if GATED else WIDTH)
    if INTERLEAVED:
        paired = 2 * first + tl.arange(0, 2 * _COLUMNS)[None, :]
        pairs = widen(tl.load(source + paired, mask=(row < count) & (paired < 2 * WIDTH), other=0.0))
        gate, up = pairs.reshape(_ROWS, _COLUMNS, 2).split()
    else:
        gate = widen(tl.load(source + column, mask=inside, other=0.0))
        up = widen(tl.load(source + WIDTH + column, mask=inside, other=0.0)) if GATED else gate
    result = gated(gate, up, ACTIVATION, ALPHA, LIMIT) if GATED else activate(gate, ACTIVATION)
    tl.store(out + row * WIDTH + column, narrow(result, out.dtype.element_ty), mask=inside)


class CopyRows:
    """Puts each token of an `x` like this at its choices' positions. Other devices' rows stay unwritten."""

    def __init__(self, x: Tensor, top_k: int, chained: bool = False) -> None:
        tokens, width = x.shape
        self._size, programs = (tokens * top_k, width), tokens * triton.cdiv(width, _COPIED.value)
        self._step = Step(_copy, programs, *x.stride(), top_k, width, chained, **chain_options(chained))

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        self._step(x, positions, out := x.new_empty(self._size))
        return out


class Activate:
    """Makes `count` rows of `width`, through a gate or a plain activation."""

    def __init__(self, count: int, width: int, by: Gate | str) -> None:
        self._size = count, width
        form = (True, *by) if isinstance(by, Gate) else (False, by, False, 0.0, 0.0)
        self._step = Step(_activate, _programs(count, width), count, width, *form)

    def __call__(self, before: Tensor) -> Tensor:
        self._step(before.contiguous(), out := before.new_empty(self._size))
        return out


def gate(before: Tensor, by: Gate | str) -> Tensor:
    """A text is the activation of a layer that has no gate."""
    with on_device(before.device):
        return Activate(len(before), before.shape[1] // (2 if isinstance(by, Gate) else 1), by)(before)
