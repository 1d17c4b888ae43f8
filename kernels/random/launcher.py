"""Checks the arguments of `fill_random_` and launches it."""

import math

import torch

from tiletune.kernels.common.checks import FLOATS, check_tensor, check_writable
from tiletune.kernels.common.elementwise import check_blocking, vector_length, walk, walk_strides
from tiletune.kernels.common.launching import FP_FUSION, mark_written, on_device
from tiletune.kernels.common.scalars import whole_number
from tiletune.kernels.random.arguments import MAX_WORD, as_signed, choose_key, scale_and_centre
from tiletune.kernels.random.device import fill_kernel, fill_strided_kernel
from tiletune.kernels.random.schema import MAX_PROGRAMS

DTYPES = (torch.uint32, torch.int32, *FLOATS)


def launch_fill(
    out: torch.Tensor,
    *,
    seed: int | None = None,
    key: int | None = None,
    offset: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    block: int,
    num_warps: int,
    max_programs: int,
) -> None:
    check_tensor("out", out, DTYPES)
    check_writable("out", out)
    check_blocking(block, num_warps)
    whole_number("config: max_programs", max_programs, 1)
    key, offset = choose_key(seed, key), whole_number("offset", offset, 0, MAX_WORD)
    n = out.numel()
    shared = (out, n, as_signed(key), as_signed(offset), *scale_and_centre(low, high, out.dtype))
    if n == 0:
        return
    grid = (min(-(-n // block), max_programs, MAX_PROGRAMS),)
    with on_device(out.device):
        if out.is_contiguous():
            fill_kernel[grid](
                *shared, block, vector_length(out), grid[0] * block < n, num_warps=num_warps, **FP_FUSION
            )
        else:
            counters = walk_strides([math.prod(out.shape[dim + 1 :]) for dim in range(out.ndim)], out)
            fill_strided_kernel[grid](
                *shared, walk(out, out), counters, block, num_warps=num_warps, **FP_FUSION
            )
    mark_written(out)
