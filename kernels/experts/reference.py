"""The expert layer in plain torch."""

from typing import Any

import torch
from torch import Tensor

from tiletune.kernels.epilogue.reference import TORCH_ACTIVATIONS
from tiletune.kernels.experts.layer import Layer
from tiletune.kernels.experts.schema import CLAMPED_SWIGLU
from tiletune.kernels.formats.fields import FP8_ROWS
from tiletune.kernels.formats.fp8 import FP8, quantize_in_torch
from tiletune.kernels.formats.operand import Operand, widened


def activate(before: Tensor, layer: Layer) -> Tensor:
    """From the first GEMM's rows to the second's."""
    if layer.gate is None:
        return TORCH_ACTIVATIONS[layer.activation or "none"](before)
    gate, up = (before[:, ::2], before[:, 1::2]) if layer.interleaved else before.tensor_split(2, dim=1)
    if layer.activation != CLAMPED_SWIGLU:
        return TORCH_ACTIVATIONS[layer.activation or "none"](gate) * up
    gate = gate.clamp(max=layer.limit)
    return gate * torch.sigmoid(layer.alpha * gate) * (up.clamp(-layer.limit, layer.limit) + 1)


def _as_multiplied(rows: Tensor, layer: Layer, weights: Operand, wide: torch.dtype) -> Tensor:
    """Rounded, to FP8 or to the dtype of `x`. A gradient passes straight through."""
    if not layer.quantizes_for(weights):
        return rows.to(layer.x.dtype).to(wide)
    rounded = FP8(*quantize_in_torch(rows.detach(), FP8_ROWS.block), FP8_ROWS.block).dequantize(wide)
    return rounded + (rows - rows.detach()).to(wide) if rows.requires_grad else rounded


def _project(rows: Tensor, layer: Layer, weights: Operand, bias: Tensor | None, expert: int) -> Tensor:
    wide = torch.promote_types(layer.x.dtype, torch.float32)
    product = _as_multiplied(rows, layer, weights, wide) @ widened(weights[expert], wide).T
    return product if bias is None else product + bias[expert].to(wide)


def experts(
    x: Tensor, gate_up: Operand, down: Operand, ids: Tensor, weights: Tensor, **options: Any
) -> Tensor:
    """In f32, or in f64 where `x` is. Only the GEMMs' inputs, and the result, are rounded."""
    layer = Layer(x, gate_up, down, ids, weights, **options)
    out = x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert in ids.unique().tolist():
        if 0 <= expert < down.shape[0]:
            token, choice = (ids == expert).nonzero(as_tuple=True)
            inner = activate(_project(x[token], layer, gate_up, layer.gate_up_bias, expert), layer)
            rows = _project(inner, layer, down, layer.down_bias, expert)
            out.index_add_(0, token, rows * weights[token, choice, None].to(out.dtype))
    return out.to(x.dtype)
