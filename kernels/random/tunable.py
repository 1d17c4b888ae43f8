"""`fill_random_` as the tuner sees it."""

from typing import Any

import torch

from tiletune.autotune.declare.tunable import Keywords, tunable
from tiletune.kernels.common.checks import check_tensor
from tiletune.kernels.random.launcher import DTYPES, launch_fill
from tiletune.kernels.random.reference import fill_reference
from tiletune.kernels.random.schema import FILL_RANDOM, MAX_PROGRAMS


def _inputs(device: torch.device, n: int, dtype: torch.dtype) -> tuple[Any, ...]:
    """The counter carries into its upper half part of the way through."""
    seed = int(torch.randint(2**62, (), device="cpu"))
    return torch.empty(n, dtype=dtype, device=device), Keywords(seed=seed, offset=2**63 - n // 2)


def _key(out: torch.Tensor, **options: Any) -> dict[str, Any]:
    check_tensor("out", out, DTYPES)
    return {"n": out.numel(), "dtype": out.dtype}


def _random(out: torch.Tensor, **options: Any) -> None:
    out.view(torch.int32 if out.itemsize == 4 else torch.int16).random_()


def _uniform(out: torch.Tensor, **options: Any) -> None:
    (out if out.is_floating_point() else out.view(torch.float32)).uniform_()


def _default(n: int) -> dict[str, Any]:
    """Small blocks spread a short fill over the multiprocessors; large ones spread a thread's set-up."""
    return {"block": 512 if n < 2**20 else 4096, "num_warps": 4, "max_programs": MAX_PROGRAMS}


fill_random = tunable(
    schema=FILL_RANDOM,
    inputs=_inputs,
    reference=fill_reference,
    key=_key,
    default=_default,
    bytes=lambda n, dtype: n * dtype.itemsize,
    baselines={"random_": _random, "uniform_": _uniform},
    served_by="tiletune.kernels.random.api:fill_random_",
)(launch_fill)
