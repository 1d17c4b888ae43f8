"""The backward pass between the layer's two GEMMs, in one pass over the sorted rows."""

import triton
import triton.language as tl

from tiletune.kernels.common.numerics import narrow, widen
from tiletune.kernels.epilogue.device import activate
from tiletune.kernels.epilogue.gradient import before_activation, clamp, logistic_slope

ROWS, _COLUMNS = tl.constexpr(4), tl.constexpr(256)


@triton.jit
def _through_gate(
    gradient: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tuple:
    """The gate's result, and the gradients of `gate` and `up` from that of the result."""
    if ACTIVATION == "clamped_swiglu":
        held, factor = tl.where(gate > LIMIT, LIMIT, gate), clamp(up, -LIMIT, LIMIT) + 1.0
        active = held / (1.0 + tl.exp(-(ALPHA * held)))
        of_gate = tl.where(gate > LIMIT, 0.0, gradient * factor * logistic_slope(held, ALPHA * held, ALPHA))
        of_up = tl.where(tl.abs(up) > LIMIT, 0.0, gradient * active)
    else:
        active, factor = activate(gate, ACTIVATION), up
        of_gate, of_up = before_activation(gradient * up, gate, ACTIVATION), gradient * active
    return active * factor, of_gate, of_up


@triton.jit(do_not_specialize=["count", "experts"])
def gate_gradient_kernel(
    before: tl.tensor,
    of_inner: tl.tensor,
    weights: tl.tensor,
    slots: tl.tensor,
    offs: tl.tensor,
    of_before: tl.tensor,
    weighted: tl.tensor,
    of_weights: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """`of_inner` is the gradient of the second GEMM's input, were every routing weight 1.

    It writes the gradient of `before`; that input again, times its weight; and the weights' gradient.
    Each may be None, and so may `of_inner` where only `weighted` is wanted. It skips other devices' rows.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slot, here = tl.load(slots + rows, rows < count, other=0), rows < tl.load(offs + experts - 1)
    weight = widen(tl.load(weights + slot, here, other=0.0))[:, None]
    row, start = rows[:, None] * WIDTH, rows[:, None] * (2 * WIDTH if GATED else WIDTH)
    dtype: tl.constexpr = before.dtype.element_ty
    total = tl.zeros((ROWS, _COLUMNS), tl.float32)
    for first in range(0, WIDTH, _COLUMNS):
        column, paired = (
            first + tl.arange(0, _COLUMNS)[None, :],
            2 * first + tl.arange(0, 2 * _COLUMNS)[None, :],
        )
        inside, pair_inside = here[:, None] & (column < WIDTH), here[:, None] & (paired < 2 * WIDTH)
        if INTERLEAVED:
            gate, up = (
                widen(tl.load(before + start + paired, pair_inside, other=0.0))
                .reshape(ROWS, _COLUMNS, 2)
                .split()
            )
        else:
            gate = widen(tl.load(before + start + column, inside, other=0.0))
            up = widen(tl.load(before + start + WIDTH + column, inside, other=0.0)) if GATED else 1.0
        gradient = 0.0 if of_inner is None else widen(tl.load(of_inner + row + column, inside, other=0.0))
        inner, of_gate, of_up = _through_gate(gradient * weight, gate, up, ACTIVATION, ALPHA, LIMIT)
        total += gradient * inner
        if weighted is not None:
            tl.store(weighted + row + column, narrow(inner * weight, dtype), inside)
        if of_before is not None:
            if INTERLEAVED:
                pairs = tl.join(narrow(of_gate, dtype), narrow(of_up, dtype)).reshape(ROWS, 2 * _COLUMNS)
                tl.store(of_before + start + paired, pairs, pair_inside)
            else:
                tl.store(of_before + start + column, narrow(of_gate, dtype), inside)
                if GATED:
                    tl.store(of_before + start + WIDTH + column, narrow(of_up, dtype), inside)
    if of_weights is not None:
        tl.store(of_weights + slot, tl.sum(total, 1), rows < count)
