"""`linear_combination`, and its torch operator."""

from collections.abc import Mapping
from typing import Any

import torch

from tiletune.kernels.common.operators import (
    check_operands,
    decode_config,
    encode_config,
    fronts,
    kernel_operator,
    needs_operator,
)
from tiletune.kernels.epilogue import tunable
from tiletune.kernels.epilogue.arguments import Factor


@fronts(tunable.linear_combination)
def linear_combination(
    acc: torch.Tensor,
    source: torch.Tensor | None = None,
    *,
    alpha: Factor = 1.0,
    beta: Factor = 0.0,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    config: Mapping[str, Any] | None = None,
) -> torch.Tensor:
    """activation(alpha·acc + beta·source), computed in f32 and rounded once.

    `alpha` and `beta` are numbers, or tensors of one element that are read on the device. Where `beta` is 0,
    `source` is not read. `activation` is None, "relu", "silu", "gelu" or "gelu_tanh".
    """
    if not needs_operator(acc, source, alpha, beta):
        return tunable.linear_combination(
            acc, source, alpha=alpha, beta=beta, activation=activation, out_dtype=out_dtype, config=config
        )
    check_operands(acc=acc, source=source, alpha=alpha, beta=beta)
    return _operator(
        acc,
        source,
        *_number_or_tensor(alpha),
        *_number_or_tensor(beta),
        activation,
        out_dtype,
        encode_config(config),
    )


def _number_or_tensor(factor: Factor) -> tuple[float, torch.Tensor | None]:
    return (0.0, factor) if isinstance(factor, torch.Tensor) else (factor, None)


def _result(acc: torch.Tensor, *others: Any) -> torch.Tensor:
    *_, out_dtype, _ = others
    return torch.empty_like(acc, dtype=out_dtype)


@kernel_operator("tiletune::linear_combination", result=_result)
def _operator(
    acc: torch.Tensor,
    source: torch.Tensor | None,
    alpha: float,
    alpha_tensor: torch.Tensor | None,
    beta: float,
    beta_tensor: torch.Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    config: str | None,
) -> torch.Tensor:
    return tunable.linear_combination(
        acc,
        source,
        alpha=alpha if alpha_tensor is None else alpha_tensor,
        beta=beta if beta_tensor is None else beta_tensor,
        activation=activation,
        out_dtype=out_dtype,
        config=decode_config(config),
    )
