"""The gated activation between an expert's two GEMMs, computed in f32 and rounded once."""

import torch
import triton
import triton.language as tl

from tiletune.kernels.common.launching import on_device
from tiletune.kernels.common.numerics import narrow, widen
from tiletune.kernels.epilogue.device import activate

CLAMPED_SWIGLU = "clamped_swiglu"
_ROWS = tl.constexpr(8)
_COLUMNS = tl.constexpr(256)


@triton.jit(do_not_specialize=["rows"])
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    source = gate_up + row * (2 * WIDTH)
    if ACTIVATION == "clamped_swiglu":
        paired = tl.program_id(1) * (2 * _COLUMNS) + tl.arange(0, 2 * _COLUMNS)[None, :]
        pairs = widen(tl.load(source + paired, mask=(row < rows) & (paired < 2 * WIDTH), other=0.0))
        gate, up = tl.split(tl.reshape(pairs, (_ROWS, _COLUMNS, 2)))
        # Comparisons, unlike minimum and maximum, keep a NaN on every back end.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        result = (up + 1.0) * gate / (1.0 + tl.exp(-ALPHA * gate))
    else:
        gate = widen(tl.load(source + column, mask=inside, other=0.0))
        up = widen(tl.load(source + WIDTH + column, mask=inside, other=0.0))
        result = activate(gate, ACTIVATION) * up
    tl.store(out + row * WIDTH + column, narrow(result, out.dtype.element_ty), mask=inside)


def _output(gate_up: torch.Tensor, activation: str, alpha: float, limit: float) -> torch.Tensor:
    return gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2))


def gate(gate_up: torch.Tensor, activation: str, alpha: float, limit: float) -> torch.Tensor:
    """activation(first half of each row) · second half.

    `CLAMPED_SWIGLU` is gpt-oss's instead, the only one that uses `alpha` and `limit`: its gate and up
    columns alternate, and give (up + 1) · gate · sigmoid(alpha · gate) once clamped to `limit`.
    """
    out = _output(gate_up, activation, alpha, limit)
    rows, width = out.shape
    grid = (-(-rows // _ROWS.value), -(-width // _COLUMNS.value))
    with on_device(out.device):
        _gate[grid](gate_up.contiguous(), out, rows, width, activation, alpha, limit)
    return out


gate_operator = torch.library.custom_op("tiletune::experts_gate", gate, mutates_args=())
gate_operator.register_fake(_output)
