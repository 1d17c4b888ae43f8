"""Each token's weighted sum of its experts' rows: in f32, in the order of its choices, rounded once."""

import torch
import triton
import triton.language as tl

from tiletune.kernels.common.launching import on_device
from tiletune.kernels.common.numerics import narrow, widen

_COLUMNS = tl.constexpr(1024)


@triton.jit
def _combine(
    rows: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.zeros((_COLUMNS,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(positions + token * TOP_K + choice).to(tl.int64)
        weight = tl.where(row >= 0, widen(tl.load(weights + token * TOP_K + choice)), 0.0)
        total += weight * widen(
            tl.load(rows + row * WIDTH + column, mask=(row >= 0) & (column < WIDTH), other=0.0)
        )
    tl.store(out + token * WIDTH + column, narrow(total, out.dtype.element_ty), mask=column < WIDTH)


def _output(
    rows: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    return rows.new_empty((positions.shape[0], rows.shape[1]), dtype=dtype)


def combine(
    rows: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """`positions` and `weights` are [tokens, top_k]. A slot whose position is -1 adds nothing."""
    out = _output(rows, positions, weights, dtype)
    tokens, width = out.shape
    with on_device(out.device):
        _combine[(tokens, -(-width // _COLUMNS.value))](
            rows.contiguous(), positions.contiguous(), weights.contiguous(), out, positions.shape[1], width
        )
    return out


combine_operator = torch.library.custom_op("tiletune::experts_combine", combine, mutates_args=())
combine_operator.register_fake(_output)
