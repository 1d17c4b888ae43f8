"""The public expert layer, and its operator for torch.compile and torch.export."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tiletune.kernels.common.operators import constant, decode_config, encode_config, fronts, needs_operator
from tiletune.kernels.experts import cache
from tiletune.kernels.experts.layer import Layer, check_layer
from tiletune.kernels.experts.tunable import EXPERTS


@fronts(EXPERTS)
def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: str | None = "silu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    config: Mapping[str, Any] | None = None,
) -> Tensor:
    """For each token, the sum over its choices of `weight · down[e] @ (activation(gate) · up)`.

    `x` is [T,H], `gate_up` [E,2I,H], `down` [E,H,I], and `ids` and `weights` [T,k]. The gate is the first I
    rows of `gate_up`, or with `interleaved` the even ones. Where it is [E,I,H] there is no gate. An id
    outside 0…E−1 adds nothing. Only the activation "clamped_swiglu" reads `alpha` and `limit`.
    """
    layer = Layer(
        x, gate_up, down, ids, weights, activation, interleaved, gate_up_bias, down_bias, alpha, limit
    )
    if not needs_operator(x, gate_up, down, ids, weights, gate_up_bias, down_bias):
        return cache.run(layer, config)
    layer = layer._replace(alpha=constant(alpha), limit=constant(limit))
    check_layer(layer)
    return _operator(*layer[:-1], encode_config(config))


@torch.library.custom_op("tiletune::experts", mutates_args=())
def _operator(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    activation: str | None,
    interleaved: bool,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    alpha: float,
    limit: float,
    config: str | None,
) -> Tensor:
    layer = Layer(
        x, gate_up, down, ids, weights, activation, interleaved, gate_up_bias, down_bias, alpha, limit
    )
    return cache.run(layer, decode_config(config))


_operator.register_fake(lambda x, *others: x.new_empty(x.shape))
