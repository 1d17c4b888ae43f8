"""Each token's weighted sum of its experts' rows: in f32, in the order of its choices, rounded once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tiletune.kernels.common.chaining import chain_options, wait_for_previous
from tiletune.kernels.common.launching import loads_together, on_device
from tiletune.kernels.common.numerics import narrow, only_if, widen
from tiletune.kernels.common.operators import kernel_operator
from tiletune.kernels.common.step import Step

_COLUMNS = tl.constexpr(1024)
_IN_FLIGHT = tl.constexpr(16)  # rows


@triton.jit
def _combine(
    rows: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + _COLUMNS - 1) // _COLUMNS
    token = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.zeros((_COLUMNS,), tl.float32)
    wait_for_previous(CHAINED)
    for choice in tl.range(TOP_K, loop_unroll_factor=max(1, min(TOP_K, _IN_FLIGHT))):
        row = tl.load(positions + token * TOP_K + choice).to(tl.int64)
        values = widen(
            tl.load(rows + row * WIDTH + column, mask=only_if(row >= 0, column < WIDTH), other=0.0)
        )
        if weights is not None:
            values *= tl.where(row >= 0, widen(tl.load(weights + token * TOP_K + choice)), 0.0)
        total += values
    tl.store(out + token * WIDTH + column, narrow(total, out.dtype.element_ty), mask=column < WIDTH)


def _output(rows: Tensor, positions: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    return rows.new_empty((positions.shape[0], rows.shape[1]), dtype=dtype)


class Combine:
    """For `positions` like these, and rows of `width`."""

    def __init__(self, positions: Tensor, width: int, chained: bool = False) -> None:
        (tokens, top_k), options = positions.shape, loads_together(positions.device) | chain_options(chained)
        programs = tokens * triton.cdiv(width, _COLUMNS.value)
        self._step = Step(_combine, programs, top_k, width, chained, **options)

    def __call__(self, rows: Tensor, positions: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        out, weights = (
            _output(rows, positions, weights, dtype),
            weights if weights is None else weights.contiguous(),
        )
        self._step(rows.contiguous(), positions.contiguous(), weights, out)
        return out


def combine(rows: Tensor, positions: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`positions` and `weights` are [tokens, top_k]. A slot whose position is -1 adds nothing."""
    with on_device(rows.device):
        return Combine(positions, rows.shape[1])(rows, positions, weights, dtype)


combine_operator = kernel_operator("tiletune::experts_combine", result=_output)(combine)
