"""The expert layer in plain torch."""

from typing import Any

import torch
from torch import Tensor

from tiletune.kernels.epilogue.reference import TORCH_ACTIVATIONS
from tiletune.kernels.experts.layer import Layer
from tiletune.kernels.experts.schema import CLAMPED_SWIGLU


def activate(before: Tensor, layer: Layer) -> Tensor:
    """From the first GEMM's rows to the second's."""
    if layer.gate is None:
        return TORCH_ACTIVATIONS[layer.activation or "none"](before)
    gate, up = (before[:, ::2], before[:, 1::2]) if layer.interleaved else before.tensor_split(2, dim=1)
    if layer.activation != CLAMPED_SWIGLU:
        return TORCH_ACTIVATIONS[layer.activation or "none"](gate) * up
    gate = gate.clamp(max=layer.limit)
    return gate * torch.sigmoid(layer.alpha * gate) * (up.clamp(-layer.limit, layer.limit) + 1)


def _project(rows: Tensor, weights: Tensor, bias: Tensor | None, expert: int) -> Tensor:
    product = rows @ weights[expert].to(rows.dtype).T
    return product if bias is None else product + bias[expert].to(rows.dtype)


def experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
    """In f32, or in f64 where `x` is. Only the second GEMM's input, and the result, are rounded."""
    layer = Layer(x, gate_up, down, ids, weights, **options)
    wide = torch.promote_types(x.dtype, torch.float32)
    out = x.new_zeros(x.shape, dtype=wide)
    for expert in ids.unique().tolist():
        if 0 <= expert < len(down):
            token, choice = (ids == expert).nonzero(as_tuple=True)
            inner = activate(_project(x[token].to(wide), gate_up, layer.gate_up_bias, expert), layer)
            rows = _project(inner.to(x.dtype).to(wide), down, layer.down_bias, expert)
            out.index_add_(0, token, rows * weights[token, choice, None].to(wide))
    return out.to(x.dtype)
