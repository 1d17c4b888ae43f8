"""The public expert layer, and its operator for torch.compile and torch.export."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tiletune.autotune.declare.tunable import Tunable
from tiletune.kernels.common.operators import (
    constant,
    fronts,
    kernel_operator,
    needs_operator,
)
from tiletune.kernels.common.training import any_autocast, autocast, wants_gradient
from tiletune.kernels.experts import cache
from tiletune.kernels.experts.backward import differentiable_experts
from tiletune.kernels.experts.layer import PARAMETERS, Layer, check_layer, for_operator, from_operator
from tiletune.kernels.experts.tunable import EXPERTS
from tiletune.kernels.formats.arguments import require_frozen
from tiletune.kernels.formats.operand import Operand


def _cast(layer: Layer) -> Layer:
    return layer._replace(**autocast(x=layer.x, gate_up=layer.gate_up, down=layer.down))


def _call(*args: Any, **options: Any) -> tuple[Tunable, list[Any], dict[str, Any]]:
    given = _cast(Layer(*args, **options))._asdict()
    return EXPERTS, [given.pop(name) for name in Layer._fields[:5]], given


@fronts(EXPERTS, _call)
def experts(
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: str | None = "silu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    quantize_rows: bool = True,
    config: Mapping[str, Any] | None = None,
) -> Tensor:
    """For each token, the sum over its choices of `weight · down[e] @ (activation(gate) · up)`.

    `x` is [T,H], `gate_up` [E,2I,H], `down` [E,H,I], and `ids` and `weights` [T,k]. The gate is the first I
    rows of `gate_up`, or with `interleaved` the even ones. Where it is [E,I,H] there is no gate. An id
    outside 0…E−1 adds nothing. Only the activation "clamped_swiglu" reads `alpha` and `limit`.

    Either weight may be FP8 or MXFP4. The rows that meet FP8 weights are quantised too, by blocks of
    (1, 128), unless `quantize_rows` is False.
    """
    options = activation, interleaved, gate_up_bias, down_bias, alpha, limit, quantize_rows
    layer = Layer(x, gate_up, down, ids, weights, *options)
    floating = x, gate_up, down, weights, gate_up_bias, down_bias
    if not (needs_operator(ids, *floating) or any_autocast() or wants_gradient(*floating)):
        return cache.run(layer, config)
    require_frozen(gate_up=gate_up, down=down)
    layer = _cast(layer)._replace(alpha=constant(alpha), limit=constant(limit))
    is_followed = wants_gradient(*floating)
    if not (is_followed or needs_operator(ids, *floating)):
        return cache.run(layer, config)
    with torch.no_grad():
        check_layer(layer)
    arguments = for_operator(layer, config)
    return differentiable_experts(*arguments)[0] if is_followed else _operator(*arguments)


@kernel_operator(
    "tiletune::experts", result=lambda x, *others: x.new_empty(x.shape), schema=f"({PARAMETERS}) -> Tensor"
)
def _operator(*arguments: Any) -> Tensor:
    return cache.run(*from_operator(*arguments))
