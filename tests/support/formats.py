"""Quantised operands whose products are exact in f32, so that every way must equal the reference."""

import itertools

import torch

from support.gemm import integers
from tiletune import FP8, MXFP4
from tiletune.kernels.formats.fields import count_blocks
from tiletune.kernels.formats.operand import widened
from tiletune.kernels.gemm.tuning import reference

E4M3 = torch.float8_e4m3fn
CODES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def exact_fp8(*size, block, device, transposed=False):
    values = integers(*size, device=device, dtype=torch.float32, transposed=transposed).to(E4M3)
    scales = torch.randint(1, 5, (*size[:-2], *count_blocks(size[-2:], block)), device=device) / 2
    return FP8(values, scales, block)


def exact_mxfp4(*size, device):
    counts = (*size[:-1], size[-1] // 32)
    like = {"dtype": torch.uint8, "device": device}
    return MXFP4(torch.randint(256, (*counts, 16), **like), torch.randint(125, 129, counts, **like))


def offsets(ms, device):
    return torch.tensor(list(itertools.accumulate(ms)), dtype=torch.int32, device=device)


def exact_product(a, b, offs, out_dtype, **epilogue):
    wide = widened(a, torch.float64), widened(b, torch.float64)
    return reference.grouped_gemm(*wide, offs, out_dtype=out_dtype, **epilogue)
