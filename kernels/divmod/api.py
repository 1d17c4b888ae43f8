"""`fast_divmod`, and its torch operator."""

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
from tiletune.kernels.divmod import tunable


@fronts(tunable.fast_divmod)
def fast_divmod(
    x: torch.Tensor, divisor: int, *, config: Mapping[str, Any] | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The quotient and the remainder of each element, for a divisor from 1 to 2³² − 1.

    `x` is uint32, or int32 with its bits read as unsigned. The results have its shape and dtype.
    """
    if needs_operator(x):
        check_operands(x=x)
        return _operator(x, divisor, encode_config(config))
    return tunable.fast_divmod(x, divisor, config=config)


@kernel_operator("tiletune::fast_divmod", result=lambda x, *_: (torch.empty_like(x), torch.empty_like(x)))
def _operator(x: torch.Tensor, divisor: int, config: str | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    return tunable.fast_divmod(x, divisor, config=decode_config(config))
