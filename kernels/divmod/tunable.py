"""`fast_divmod` as the tuner sees it."""

from collections.abc import Callable
from typing import Any

import torch

from tiletune.autotune.declare.baselines import Prepared
from tiletune.autotune.declare.tunable import tunable
from tiletune.kernels.common.checks import check_tensor
from tiletune.kernels.divmod.launcher import WORDS, launch_divmod
from tiletune.kernels.divmod.reference import divmod_reference
from tiletune.kernels.divmod.schema import FAST_DIVMOD


def _inputs(device: torch.device, n: int, dtype: torch.dtype) -> tuple[torch.Tensor, int]:
    """The multiplier of 7 needs 33 bits, so every step of the division counts."""
    return torch.randint(-(2**31), 2**31, (n,), dtype=torch.int32, device=device).view(dtype), 7


def _key(x: torch.Tensor, divisor: int) -> dict[str, Any]:
    check_tensor("x", x, WORDS)
    return {"n": x.numel(), "dtype": x.dtype}


def _eager(x: torch.Tensor, divisor: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The same work on signed words, which are all that torch divides."""
    signed = x.view(torch.int32)
    return signed // divisor, signed % divisor


def _compiled(x: torch.Tensor, divisor: int) -> Callable[[], Any]:
    compiled, signed = torch.compile(_eager, dynamic=True), x.view(torch.int32)
    compiled(signed, divisor)
    return lambda: compiled(signed, divisor)


fast_divmod = tunable(
    schema=FAST_DIVMOD,
    inputs=_inputs,
    reference=divmod_reference,
    key=_key,
    default={"block": 1024, "num_warps": 4, "evict_first": False},
    bytes=lambda n: 12 * n,
    baselines={"eager": _eager, "torch.compile": Prepared(_compiled, slow=True)},
    served_by="tiletune.kernels.divmod.api:fast_divmod",
)(launch_divmod)
