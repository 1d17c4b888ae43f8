"""Checks the arguments of `linear_combination` and launches it."""

import torch

from tiletune.kernels.common.checks import FLOATS, check_tensor
from tiletune.kernels.common.elementwise import check_blocking, grid, vector_length, walk
from tiletune.kernels.common.launching import FP_FUSION, on_device
from tiletune.kernels.epilogue.arguments import (
    Factor,
    activation_name,
    check_beta,
    check_factor,
    output_dtype,
)
from tiletune.kernels.epilogue.kernel import linear_combination_kernel


def launch_linear_combination(
    acc: torch.Tensor,
    source: torch.Tensor | None = None,
    *,
    alpha: Factor = 1.0,
    beta: Factor = 0.0,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    block: int,
    num_warps: int,
    evict_first: bool,
) -> torch.Tensor:
    _check(acc, source, alpha, beta)
    check_blocking(block, num_warps)
    activation = activation_name(activation)
    out = torch.empty_like(acc, dtype=output_dtype(out_dtype, None, acc.dtype))
    if n := acc.numel():
        with on_device(acc.device):
            linear_combination_kernel[grid(n, block)](
                out,
                acc,
                walk(acc, out),
                source,
                None if source is None else walk(source, out),
                alpha if isinstance(alpha, torch.Tensor) else float(alpha),
                beta if isinstance(beta, torch.Tensor) else float(beta),
                n,
                ALPHA_IN_MEMORY=isinstance(alpha, torch.Tensor),
                BETA_IN_MEMORY=isinstance(beta, torch.Tensor),
                ACTIVATION=activation,
                BLOCK=block,
                VECTOR=vector_length(out, acc, acc if source is None else source),
                EVICTION="evict_first" if evict_first else "",
                num_warps=num_warps,
                **FP_FUSION,
            )
    return out


def _check(acc: torch.Tensor, source: torch.Tensor | None, alpha: Factor, beta: Factor) -> None:
    check_tensor("acc", acc, FLOATS)
    if source is not None:
        check_tensor("source", source, FLOATS, acc.shape, acc.device)
    check_factor("alpha", alpha, 1, acc.device)
    check_factor("beta", beta, 1, acc.device)
    check_beta(beta, source)
