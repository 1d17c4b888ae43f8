"""What a call of the expert layer asks for, as one value; its checks; and the shape that it makes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.checks import FLOATS, check_tensor
from tiletune.kernels.common.operators import decode_config, encode_config
from tiletune.kernels.common.scalars import finite_number, positive_number
from tiletune.kernels.experts.schema import ACTIVATIONS, CLAMPED_SWIGLU, check_sizes
from tiletune.kernels.formats.arguments import beside_values, check_any_format, check_rows_for, joined
from tiletune.kernels.formats.fp8 import FP8
from tiletune.kernels.formats.mxfp4 import MXFP4
from tiletune.kernels.formats.operand import Operand, format_of, is_transposed, stored
from tiletune.kernels.gemm.problem import Gate, Problem

IDS = (torch.int64, torch.int32)


class Layer(NamedTuple):
    """`tf32=None` follows torch's setting."""

    x: Tensor
    gate_up: Any  # a tensor, FP8 or MXFP4
    down: Any
    ids: Tensor
    weights: Tensor
    activation: str | None = "silu"
    interleaved: bool = False
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    alpha: float = 1.702
    limit: float = 7.0
    quantize_rows: bool = True
    tf32: bool | None = None

    @property
    def gate(self) -> Gate | None:
        """None where the layer has only an activation."""
        if self.gate_up.shape[1] == self.down.shape[2] != 0:
            return None
        numbers = (float(self.alpha), float(self.limit)) if self.activation == CLAMPED_SWIGLU else (0.0, 0.0)
        return Gate(self.activation or "none", self.interleaved, *numbers)

    def quantizes_for(self, weights: Operand) -> bool:
        return self.quantize_rows and isinstance(weights, FP8)

    @property
    def uses_tf32(self) -> bool:
        return Problem(self.x, self.down, tf32=self.tf32).uses_tf32


PARAMETERS = (
    "Tensor x, Tensor gate_up, Tensor down, Tensor ids, Tensor weights, str? activation, bool interleaved, "
    "Tensor? gate_up_bias, Tensor? down_bias, float alpha, float limit, bool quantize_rows, "
    "Tensor? gate_up_scales, str? gate_up_form, Tensor? down_scales, str? down_form, str? config"
)


def for_operator(layer: Layer, config: Mapping[str, Any] | None) -> tuple[Any, ...]:
    """The arguments for `PARAMETERS`. The layer's own fields come first, in their order."""
    values = layer._replace(gate_up=stored(layer.gate_up), down=stored(layer.down))
    return *values[:-1], *beside_values(layer.gate_up), *beside_values(layer.down), encode_config(config)


def from_operator(*arguments: Any) -> tuple[Layer, dict[str, str] | None]:
    x, gate_up, down, *others, gate_up_scales, gate_up_form, down_scales, down_form, config = arguments
    weights = joined(gate_up, gate_up_scales, gate_up_form), joined(down, down_scales, down_form)
    return Layer(x, *weights, *others), decode_config(config)


def _check_weights(name: str, weights: Any, x: Tensor, shape: tuple[int | None, ...]) -> None:
    check_any_format(name, weights, (x.dtype,), shape, x.device)
    check_rows_for(name, weights, "x", x.dtype)
    if isinstance(weights, MXFP4) and weights.is_transposed:
        raise InputError(f"{name} is a transposed MXFP4; its blocks must run along its last dimension")


def check_layer(layer: Layer) -> None:
    x, gate_up, down = layer.x, layer.gate_up, layer.down
    check_tensor("x", x, FLOATS, (None, None))
    (tokens, hidden), device = x.shape, x.device
    _check_weights("gate_up", gate_up, x, (None, None, hidden))
    experts, rows, _ = gate_up.shape
    _check_weights("down", down, x, (experts, hidden, None))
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
    for name, switch in ("interleaved", layer.interleaved), ("quantize_rows", layer.quantize_rows):
        if not isinstance(switch, bool):
            raise InputError(f"{name} must be True or False, not {switch!r}")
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
        "layout": "nn" if is_transposed(layer.gate_up) and not isinstance(layer.down, MXFP4) else "nt",
        "tf32": layer.uses_tf32,
        "activation": layer.activation or "none",
        "gated": layer.gate is not None,
        "interleaved": layer.interleaved,
        "bias": layer.gate_up_bias is not None or layer.down_bias is not None,
        "format": str(format_of(layer.gate_up)),
        "down_format": str(format_of(layer.down)),
        "quantize_rows": layer.quantize_rows,
    }
