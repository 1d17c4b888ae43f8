"""Random operands to tune on. Neighbouring scales differ, so that a wrong one shows."""

import math

import torch

from tiletune.kernels.formats.fields import MXFP4_BLOCK, Format, count_blocks
from tiletune.kernels.formats.fp8 import FP8
from tiletune.kernels.formats.mxfp4 import MXFP4
from tiletune.kernels.formats.operand import Operand
from tiletune.kernels.formats.rows import E4M3, LARGEST

_FP8_SPREAD = 128.0  # as if the largest of a block, 3.5 deviations out, had been scaled to 448
_MXFP4_SPREAD = 3.9  # of all codes, under three scales that are equally likely


def random_operand(
    size: tuple[int, ...], of: Format, transposed: bool, std: float, device: torch.device, dtype: torch.dtype
) -> Operand:
    """Of about that deviation. The format's blocks are over the last two of `size`."""
    if transposed:
        return random_operand((*size[:-2], size[-1], size[-2]), of.transposed(), False, std, device, dtype).mT
    if of.kind == "fp8":
        values = torch.empty(size, dtype=torch.bfloat16, device=device).normal_(std=_FP8_SPREAD)
        exponents = torch.empty(*size[:-2], *count_blocks(size[-2:], of.block), device=device).uniform_(-1, 1)
        scales = exponents.float().exp2() * (std / _FP8_SPREAD)
        return FP8(values.clamp_(-LARGEST, LARGEST).to(E4M3), scales, of.block)
    if of.kind == "mxfp4":
        counts = *size[:-1], size[-1] // MXFP4_BLOCK
        usual = 127 + round(math.log2(std / _MXFP4_SPREAD))
        return MXFP4(
            torch.randint(256, (*counts, MXFP4_BLOCK // 2), dtype=torch.uint8, device=device),
            torch.randint(usual - 1, usual + 2, counts, dtype=torch.uint8, device=device),
        )
    return torch.empty(size, dtype=dtype, device=device).normal_(std=std)
