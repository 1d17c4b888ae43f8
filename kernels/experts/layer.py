"""What a call of the expert layer asks for, as one value; its checks; and the shape that it makes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.checks import FLOATS, check_tensor
from tiletune.kernels.common.scalars import finite_number, positive_number
from tiletune.kernels.experts.schema import ACTIVATIONS, CLAMPED_SWIGLU, check_sizes
from tiletune.kernels.gemm.problem import Gate, Problem

IDS = (torch.int64, torch.int32)


class Layer(NamedTuple):
    """`tf32=None` follows torch's setting."""

    x: Tensor
    gate_up: Tensor
    down: Tensor
    ids: Tensor
    weights: Tensor
    activation: str | None = "silu"
    interleaved: bool = False
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    alpha: float = 1.702
    limit: float = 7.0
    tf32: bool | None = None

    @property
    def gate(self) -> Gate | None:
        """None where the layer has only an activation."""
        if self.gate_up.shape[1] == self.down.shape[2] != 0:
            return None
        numbers = (float(self.alpha), float(self.limit)) if self.activation == CLAMPED_SWIGLU else (0.0, 0.0)
        return Gate(self.activation or "none", self.interleaved, *numbers)

    @property
    def uses_tf32(self) -> bool:
        return Problem(self.x, self.down, tf32=self.tf32).uses_tf32


def check_layer(layer: Layer) -> None:
    x, gate_up, down = layer.x, layer.gate_up, layer.down
    check_tensor("x", x, FLOATS, (None, None))
    (tokens, hidden), device = x.shape, x.device
    check_tensor("gate_up", gate_up, (x.dtype,), (None, None, hidden), device)
    experts, rows, _ = gate_up.shape
    check_tensor("down", down, (x.dtype,), (experts, hidden, None), device)
    width = down.shape[2]
    if rows != 2 * width and rows != width:
        raise InputError(
            f"gate_up has {rows} rows for each expert, and down {width} columns: "
            "it must have twice as many, or as many where there is no gate"
        )
    check_tensor("ids", layer.ids, IDS, (tokens, None), device)
    check_tensor("weights", layer.weights, FLOATS, tuple(layer.ids.shape), device)
    if layer.gate_up_bias is not None:
        check_tensor("gate_up_bias", layer.gate_up_bias, FLOATS, (experts, rows), device)
    if layer.down_bias is not None:
        check_tensor("down_bias", layer.down_bias, FLOATS, (experts, hidden), device)
    check_sizes(tokens, experts, layer.ids.shape[1], hidden, width)
    _check_activation(layer, has_gate=rows == 2 * width)


def _check_activation(layer: Layer, has_gate: bool) -> None:
    if layer.activation is not None and layer.activation not in ACTIVATIONS:
        names = ", ".join(ACTIVATIONS[1:])
        raise InputError(f"activation must be None or one of {names}, not {layer.activation!r}")
    if not isinstance(layer.interleaved, bool):
        raise InputError(f"interleaved must be True or False, not {layer.interleaved!r}")
    finite_number("alpha", layer.alpha)
    positive_number("limit", layer.limit)
    if not has_gate and (layer.interleaved or layer.activation == CLAMPED_SWIGLU):
        what = "interleaved" if layer.interleaved else f"activation {CLAMPED_SWIGLU}"
        raise InputError(f"{what} needs a gate, but gate_up has only as many rows as down has columns")


def fields_of(layer: Layer) -> dict[str, Any]:
    check_layer(layer)
    (experts, hidden, width), (tokens, top_k) = layer.down.shape, layer.ids.shape
    return {
        **{"tokens": tokens, "experts": experts, "top_k": top_k, "hidden": hidden, "width": width},
        "dtype": layer.x.dtype,
        "layout": "nn" if layer.gate_up.stride(1) < layer.gate_up.stride(2) else "nt",
        "tf32": layer.uses_tf32,
        "activation": layer.activation or "none",
        "gated": layer.gate is not None,
        "interleaved": layer.interleaved,
        "bias": layer.gate_up_bias is not None or layer.down_bias is not None,
    }
