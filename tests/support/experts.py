"""Small expert layers, and a configuration for each way through their kernels."""

import pytest
import torch

from tiletune.kernels.experts import reference
from tiletune.kernels.experts.tunable import inputs


def _way(schedule, m, n, k, warps=4, split_k=1, **switches):
    knobs = {"schedule": schedule, "block_m": m, "block_n": n, "block_k": k, "num_warps": warps}
    knobs |= {
        "split_k": split_k,
        "num_stages": 1 if schedule == "rowwise" else 3,
        "tma": schedule != "rowwise",
    }
    both = {f"{step}_{knob}": value for step in ("up", "down") for knob, value in knobs.items()}
    return {"gather": True, "fuse": True, "chain": True} | both | switches


WAYS = {
    "tiled": _way("tiled", 16, 64, 64),
    "copied": _way("persistent", 64, 64, 64, gather=False),
    "unfused": _way("tiled", 64, 128, 64, fuse=False, chain=False),
    "split": _way("tiled", 32, 64, 32, split_k=2),
    "unsorted": _way("rowwise", 1, 8, 32, warps=1),
    "specialised": _way("specialised", 128, 256, 64, 8),
    "dealt-tall": _way("dealt", 256, 128, 64, 8, split_k=2),
    "lockstep-copied": _way("lockstep", 128, 128, 64, 8, split_k=2, gather=False),
}
# The interpreter runs no Gluon.
EVERY_WAY = [
    pytest.param(name, marks=[pytest.mark.gpu] if way["up_num_warps"] == 8 else [])
    for name, way in WAYS.items()
]

# On the longest way to a gradient: the gate (twice, for its slope), its up, the gradient of their product,
# that of the two, that of a choice's row, and their sum.
LAYER_ROUNDINGS = 7


def layer_of(device, way=None, **changes):
    """Arguments and keywords. No size is a multiple of a tile's, and a GPU gets several tiles each way."""
    sizes = (900, 200, 328) if way and torch.device(device).type == "cuda" else (7, 72, 40)
    shape = dict(zip(("tokens", "hidden", "width"), sizes, strict=True)) | {"experts": 12, "top_k": 3}
    shape |= {"dtype": torch.bfloat16, "layout": "nt", "tf32": False, "activation": "silu"}
    shape |= {"gated": True, "interleaved": False, "bias": False} | (
        {"tokens": 2} if way == "unsorted" else {}
    )
    torch.manual_seed(0)
    *args, options = inputs(torch.device(device), **shape | changes)
    del options["tf32"]
    return args, options


def assert_near_exact(got, args, options):
    """Up to four roundings lie on the way, and in f32 the order of the sums shows."""
    exact = reference.experts(args[0].double(), *args[1:], **options)
    assert (got.shape, got.dtype) == (exact.shape, args[0].dtype)
    error = torch.finfo(got.dtype).eps * (8 if got.itemsize == 4 else 1)
    assert ((got - exact).norm(dim=1) <= 2 * error * exact.norm(dim=1)).all()
