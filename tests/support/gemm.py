"""Operands whose sums are exact in f32, so that every configuration must equal the reference."""

import itertools

import pytest
import torch

from tiletune.kernels.gemm.tuning import reference

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
LAYOUTS = ["nn", "nt", "tn", "tt"]


def integers(*size, device, dtype=torch.bfloat16, transposed=False):
    stored = (*size[:-2], size[-1], size[-2]) if transposed else size
    values = torch.randint(-5, 6, stored, device=device, dtype=torch.int8).to(dtype)
    return values.mT if transposed else values


def operands(ms, n, k, device, dtype=torch.bfloat16, layout="nt", spare_rows=0):
    torch.manual_seed(0)
    a = integers(sum(ms) + spare_rows, k, device=device, dtype=dtype, transposed=layout[0] == "t")
    b = integers(len(ms), k, n, device=device, dtype=dtype, transposed=layout[1] == "t")
    return a, b, torch.tensor(list(itertools.accumulate(ms)), dtype=torch.int32, device=device)


def expected(a, b, offs, **epilogue):
    epilogue.setdefault("out_dtype", a.dtype)
    return reference.grouped_gemm(a.double(), b.double(), offs, **epilogue)


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


# One configuration for each way through the kernels.
PATHS = {
    "pointers": {"block_m": 64, "block_n": 64, "block_k": 64, "tma": False},
    "tma": {"block_m": 64, "block_n": 64, "block_k": 64},
    "swapped": {"block_m": 16, "block_n": 64, "block_k": 64, "swap": True},
    "persistent": {"block_m": 128, "block_n": 256, "block_k": 64, "schedule": "persistent", "num_warps": 8},
    "persistent-split": {"block_m": 32, "block_n": 64, "block_k": 32, "schedule": "persistent", "split_k": 2},
    "split": {"block_m": 32, "block_n": 64, "block_k": 32, "split_k": 3, "swap": True},
    "split-pointers": {"block_m": 32, "block_n": 64, "block_k": 64, "split_k": 2, "tma": False, "swap": True},
    "specialised": {"block_m": 128, "block_n": 256, "block_k": 64, "schedule": "specialised"},
    "specialised-tall": {"block_m": 256, "block_n": 64, "block_k": 64, "schedule": "specialised"},
    "dealt": {"block_m": 128, "block_n": 128, "block_k": 64, "schedule": "dealt"},
    "dealt-split": {"block_m": 256, "block_n": 128, "block_k": 32, "schedule": "dealt", "split_k": 3},
    "lockstep": {"block_m": 128, "block_n": 256, "block_k": 64, "schedule": "lockstep"},
    "lockstep-split": {"block_m": 128, "block_n": 256, "block_k": 64, "schedule": "lockstep", "split_k": 4},
}
# A knob that picks the way is never left to the default, which follows the shape.
_PLAIN = {"schedule": "tiled", "tma": True, "swap": False, "split_k": 1, "num_stages": 3}
PATHS = {name: _PLAIN | config for name, config in PATHS.items()}
# The interpreter runs no Gluon, and one of these is enough to show what takes its place.
EVERY_PATH = [
    pytest.param(config, id=name, marks=[pytest.mark.gpu] if name.startswith(("dealt", "lockstep-")) else [])
    for name, config in PATHS.items()
]
