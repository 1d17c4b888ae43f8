"""Checks the arguments of `fast_divmod` and launches it."""

import torch

from tiletune.kernels.common.checks import check_tensor
from tiletune.kernels.common.division import divider
from tiletune.kernels.common.elementwise import check_blocking, grid, walk
from tiletune.kernels.common.launching import FP_FUSION, on_device
from tiletune.kernels.divmod.device import divmod_kernel

WORDS = (torch.uint32, torch.int32)


def launch_divmod(
    x: torch.Tensor, divisor: int, *, block: int, num_warps: int, evict_first: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    check_tensor("x", x, WORDS)
    check_blocking(block, num_warps)
    by = divider(divisor)
    quotients, remainders = torch.empty_like(x), torch.empty_like(x)
    if n := x.numel():
        eviction = "evict_first" if evict_first else ""
        with on_device(x.device):
            divmod_kernel[grid(n, block)](
                x,
                quotients,
                remainders,
                walk(x, quotients),
                by,
                n,
                block,
                eviction,
                num_warps=num_warps,
                **FP_FUSION,
            )
    return quotients, remainders
