"""The two kernels for MXFP4 weights on Hopper. Elsewhere, the portable kernel stands in for them."""

import math
import random

import pytest
import torch

import tiletune
from support.experts import assert_near_exact, layer_of
from support.formats import CODES, exact_mxfp4, exact_product, offsets
from support.gemm import assert_equal, integers
from tiletune import MXFP4, InputError
from tiletune.autotune.values.records import Device
from tiletune.kernels.experts.tunable import EXPERTS
from tiletune.kernels.gemm.tunable import GEMM, GROUPED_GEMM

BF16, F32 = torch.bfloat16, torch.float32
H100, A100 = Device("H100", "sm_90", 132), Device("A100", "sm_80", 108)


def way(schedule, m, n, k, **more):
    return {"schedule": schedule, "block_m": m, "block_n": n, "block_k": k, **more}


WAYS = {
    "direct": way("direct", 8, 16, 512, num_warps=4),
    "direct-wide": way("direct", 16, 64, 128, num_warps=2),
    "staged": way("staged", 128, 256, 64),
    "staged-tall": way("staged", 256, 128, 64),
    "staged-deep": way("staged", 16, 256, 256),
    "staged-split": way("staged", 128, 128, 128, split_k=3),
}
EVERY_WAY = [pytest.param(name, marks=[pytest.mark.gpu] if name != "direct" else []) for name in WAYS]


@pytest.mark.parametrize("name", EVERY_WAY)
def test_awkward_sizes_are_exact_with_the_whole_epilogue(name, device):
    chance, on_gpu = random.Random(name), device.type == "cuda"
    torch.manual_seed(0)
    # Every number of parts; few enough tiles to split, and more than one for each program.
    cases = [([3, 0, 33, 70, 128, 300], 328, 1056), ([200] * 30, 1048, 320), ([1, 0, 9], 8, 32)]
    for ms, n, k in cases if on_gpu else cases[2:]:
        n += 3 * name.startswith("direct")
        a, offs = integers(sum(ms) + 2, k, device=device, dtype=BF16), offsets(ms, device)
        bias, source = integers(len(ms), n, device=device), integers(len(a), n, device=device)
        epilogue = {"bias": bias, "source": source, "alpha": 0.5, "beta": 2.0, "activation": "relu"}
        for _ in range(2):  # the second repeats the launch, on other weights
            b = exact_mxfp4(2 * len(ms), n, k, device=device)[chance.randint(0, 1) :: 2].mT
            got = tiletune.grouped_gemm(a, b, offs, **epilogue, out_dtype=F32, config=WAYS[name])
            assert_equal(got, exact_product(a, b, offs, F32, **epilogue))


@pytest.mark.gpu
@pytest.mark.parametrize("name", WAYS)
def test_every_code_counts_as_itself_under_every_scale_beside_any_other(name, device):
    """The scales rise along one block of K, and are shuffled or small along the others."""
    torch.manual_seed(0)
    every = torch.arange(256)
    codes = torch.stack([torch.randperm(32) % 16 for _ in range(256 * 4)]).view(256, 4, 32)
    scales = torch.stack([every, every // 2, torch.randperm(256).clamp(max=254), every // 3], 1)
    codes[scales >= 253] &= 11  # the larger ones would overflow, and make NaN of A's zeros
    b = MXFP4((codes[..., ::2] | codes[..., 1::2] << 4).byte().to(device), scales.byte().to(device))
    wanted = (torch.tensor(CODES).double()[codes] * (scales[..., None] - 127.0).double().exp2()).flatten(1)
    wanted[255] = math.nan
    got = tiletune.gemm(torch.eye(128, device=device, dtype=BF16), b.mT, out_dtype=F32, config=WAYS[name])
    torch.testing.assert_close(got.cpu(), wanted.T.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["direct", "staged"])
def test_offsets_that_fall_give_nan_and_rows_that_suit_neither_kernel_are_right(name, device):
    a, b = integers(40, 65, device=device, dtype=BF16), exact_mxfp4(3, 72, 64, device=device).mT
    falling = torch.tensor([30, 10, 40], dtype=torch.int32, device=device)
    assert tiletune.grouped_gemm(a[:, 1:].contiguous(), b, falling, config=WAYS[name]).isnan().all()
    offs = offsets([30, 0, 7], device)
    got = tiletune.grouped_gemm(a[:, 1:], b, offs, config=WAYS[name])
    assert_equal(got, exact_product(a[:, 1:], b, offs, BF16))


GATES = {
    "interleaved": {"activation": "clamped_swiglu", "interleaved": True, "bias": True},
    "apart": {"bias": True},
    "none": {"gated": False, "activation": "gelu"},
}


@pytest.mark.parametrize(
    ("name", "gate"),
    [
        pytest.param(name, gate, marks=[] if (name, gate) == ("unsorted", "apart") else [pytest.mark.gpu])
        for name in ("unsorted", "direct", "staged", "staged-split")
        for gate in GATES
    ],
)
def test_an_awkward_layer_is_right_under_every_gate(name, gate, device):
    sizes = {"hidden": 608, "width": 320} if device.type == "cuda" else {"hidden": 64, "width": 32}
    tokens = 2 if name == "unsorted" else 300
    args, options = layer_of(device, tokens=tokens, format="mxfp4", **sizes, **GATES[gate])
    args[3][0, 0], args[3][1, 1:] = -1, 5
    config = {f"{step}_{knob}": v for step in ("up", "down") for knob, v in WAYS.get(name, {}).items()}
    for _ in range(3):  # the later calls repeat the first one's launches
        args[0] = torch.randn_like(args[0])
        assert_near_exact(tiletune.experts(*args, **options, config=config or {"sort": False}), args, options)


def default_of(tunable, device, given=(), **fields):
    return tunable.complete(dict(given), tunable.schema.parse({"format": "mxfp4"} | fields), device)


def test_defaults_follow_the_rows_of_a_group_and_leave_the_rest_to_the_portable_kernel():
    def schedule(device=H100, **fields):
        return default_of(GROUPED_GEMM, device, **{"groups": 64, "n": 4096, "k": 2048} | fields)["schedule"]

    assert (schedule(m=8), schedule(m=8192), schedule(m=8, n=4099)) == ("direct", "staged", "direct")
    others = schedule(A100, m=8), schedule(m=8, dtype="f16"), schedule(m=8, layout="nn")
    assert set(others) <= {"tiled", "persistent"}
    assert default_of(GEMM, H100, m=128, n=2048, k=16384)["split_k"] > 1
    tile = way("staged", 128, 256, 64)
    assert default_of(GEMM, H100, tile, m=512, n=4096, k=4096)["num_stages"] == 7  # all that fit
    layer = {"experts": 64, "top_k": 4, "hidden": 2048, "width": 1024}
    assert [default_of(EXPERTS, H100, tokens=t, **layer)["sort"] for t in (1, 64)] == [False, True]
    assert default_of(EXPERTS, A100, tokens=1, **layer)["sort"]
    with pytest.raises(InputError, match="schedule staged needs rows of bf16"):
        default_of(GEMM, H100, {"schedule": "staged"}, m=1, n=64, k=64, dtype="f16")
