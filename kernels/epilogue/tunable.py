"""`linear_combination` as the tuner sees it."""

from typing import Any

import torch

from tiletune.autotune.declare.tunable import Keywords, tunable
from tiletune.kernels.common.checks import FLOATS, check_tensor
from tiletune.kernels.epilogue.arguments import Factor, activation_name, output_dtype
from tiletune.kernels.epilogue.launcher import launch_linear_combination
from tiletune.kernels.epilogue.reference import TORCH_ACTIVATIONS, epilogue_reference
from tiletune.kernels.epilogue.schema import LINEAR_COMBINATION

_CHUNK = 1 << 24


def _inputs(
    device: torch.device, n: int, dtype: torch.dtype, activation: str, source: bool, out_dtype: torch.dtype
) -> tuple[Any, ...]:
    tensors = [torch.randn(n, dtype=dtype, device=device) for _ in range(1 + source)]
    beta = -0.75 if source else 0.0
    return *tensors, Keywords(alpha=1.25, beta=beta, activation=activation, out_dtype=out_dtype)


def _key(
    acc: torch.Tensor,
    source: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    **factors: Factor,
) -> dict[str, Any]:
    check_tensor("acc", acc, FLOATS)
    return {
        "n": acc.numel(),
        "dtype": acc.dtype,
        "activation": activation_name(activation),
        "source": source is not None,
        "out_dtype": output_dtype(out_dtype, None, acc.dtype),
    }


def _reference(
    acc: torch.Tensor,
    source: torch.Tensor | None = None,
    *,
    alpha: Factor = 1.0,
    beta: Factor = 0.0,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    out = acc.new_empty(acc.shape, dtype=out_dtype)
    flat, flat_source = acc.reshape(-1), None if source is None else source.reshape(-1)
    for start in range(0, len(flat), _CHUNK):
        part = slice(start, start + _CHUNK)
        added = None if flat_source is None else flat_source[part]
        out.view(-1)[part] = epilogue_reference(flat[part], alpha, beta, added, None, activation)
    return out


def _eager(
    acc: torch.Tensor,
    source: torch.Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    activation: str,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    x = acc * alpha if source is None else (acc * alpha).add_(source, alpha=beta)
    return TORCH_ACTIVATIONS[activation](x).to(out_dtype)


def _default(dtype: torch.dtype, out_dtype: torch.dtype) -> dict[str, Any]:
    """Two accesses of 16 bytes for each thread."""
    return {"block": 4096 // max(dtype.itemsize, out_dtype.itemsize), "num_warps": 4, "evict_first": False}


def _bytes(n: int, dtype: torch.dtype, source: bool, out_dtype: torch.dtype) -> int:
    return n * ((1 + source) * dtype.itemsize + out_dtype.itemsize)


linear_combination = tunable(
    schema=LINEAR_COMBINATION,
    inputs=_inputs,
    reference=_reference,
    key=_key,
    default=_default,
    bytes=_bytes,
    baselines={"eager": _eager},
    served_by="tiletune.kernels.epilogue.api:linear_combination",
)(launch_linear_combination)
