"""Operands whose sums are exact in f32, so that every configuration must equal the reference."""

import itertools

import pytest
import torch

from tiletune.kernels.epilogue.reference import TORCH_ACTIVATIONS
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

_WIDE = {"block_m": 128, "block_n": 256, "block_k": 64, "num_stages": 3, "schedule": "specialised"}
_SMALL = {"block_m": 64, "block_n": 128, "block_k": 64, "num_stages": 3, "schedule": "tiled", "swap": False}
# The same for a result [G,M,N].
STACK_PATHS = {
    "tiled": _SMALL | {"split_k": 1},
    "split": _SMALL | {"block_m": 32, "block_k": 32, "split_k": 3, "swap": True},
    "specialised": _WIDE,
    "deep": _WIDE | {"num_stages": 4},
    "short": _WIDE | {"block_k": 32, "num_stages": 6},
    "tall": _WIDE | {"block_m": 256, "block_n": 128, "block_k": 32, "num_stages": 8},
    "narrow": _WIDE | {"block_n": 64, "block_k": 128},
}
EVERY_STACK_PATH = [
    pytest.param(
        config, id=name, marks=[] if name in ("tiled", "split", "specialised") else [pytest.mark.gpu]
    )
    for name, config in STACK_PATHS.items()
]


def of_any_form(a, b, offs=None, bias=None, source=None, alpha=1.0, beta=0.0, activation=None):
    """`gemm` or `grouped_gemm` in f64, in steps that autograd follows."""
    a, b = a.double(), b.double()

    def finish(product, group, source_part, bias_shape=(1, -1)):
        scales = (f.double().flatten()[group % f.numel()] if torch.is_tensor(f) else f for f in (alpha, beta))
        x = next(scales) * product
        if source is not None:
            x = x + next(scales) * source.double()[source_part]
        if bias is not None:
            x = x + torch.atleast_2d(bias.double())[group].reshape(bias_shape)
        return TORCH_ACTIVATIONS[activation or "none"](x)

    if offs is None:
        if a.ndim == 2:
            return finish(a @ b, 0, ...)
        return torch.stack([finish(a[g] @ b[g], g, g) for g in range(len(a))])
    ends = offs.tolist()
    cuts = list(enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends]))))
    if b.ndim == 3:
        parts = [finish(a[cut] @ b[g], g, cut) for g, cut in cuts]
        return torch.cat([*parts, a.new_zeros(len(a) - ends[-1], b.shape[2])])
    if a.ndim == 3:
        parts = [finish(a[g] @ b[:, cut], g, (..., cut), (-1, 1)) for g, cut in cuts]
        return torch.cat([*parts, a.new_zeros(a.shape[1], b.shape[1] - ends[-1])], 1)
    return torch.stack([finish(a[:, cut] @ b[cut], g, g) for g, cut in cuts])
