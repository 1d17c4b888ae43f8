"""bf16 and FP8 give in the interpreter what they give on a GPU, where these tests hold too."""

import math

import pytest
import torch
import triton
import triton.language as tl

import tiletune.autotune.declare.runtime  # noqa: F401 (it mends the interpreter)

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


@triton.jit
def _apply(a, b, out, WHAT: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x, y = tl.load(a + at), tl.load(b + at)
    if WHAT == "dot":
        z = tl.dot(x, y)
    elif WHAT == "add":
        z = x + y
    elif WHAT == "multiply":
        z = x * y
    elif WHAT == "negate":
        z = -x
    elif WHAT == "constant":
        z = x + tl.full((32, 32), 1.5, x.dtype)
    elif WHAT == "compare":
        z = tl.where((x < y) & (x > -y), x, y)
    elif WHAT == "maximum":
        z = tl.maximum(x, y)
    elif WHAT == "max":
        z = tl.max(x, 1, keep_dims=True).broadcast_to(32, 32)
    elif WHAT == "argmin":
        z = tl.argmin(x, 1, keep_dims=True).broadcast_to(32, 32)
    elif WHAT == "sum":
        z = tl.sum(x, 1, keep_dims=True).broadcast_to(32, 32)
    elif WHAT == "total":
        z = tl.sum(tl.where(at < 8, x, tl.zeros_like(x)))
    elif WHAT == "cumsum":
        z = tl.cumsum(x, 1)
    elif WHAT == "from_integers":
        z = (at - 500).to(x.dtype)
    else:
        z = x.to(tl.int32)
    tl.store(out + at, z)


EXPECTED = {
    "dot": lambda x, y: x.float() @ y.float(),
    "add": torch.add,
    "multiply": torch.mul,
    "negate": lambda x, y: -x,
    "constant": lambda x, y: x + 1.5,
    "compare": lambda x, y: torch.where((x < y) & (x > -y), x, y),
    "maximum": torch.maximum,
    "max": lambda x, y: x.amax(1, keepdim=True),
    "argmin": lambda x, y: x.argmin(1, keepdim=True),
    "sum": lambda x, y: x.sum(1, keepdim=True),
    "total": lambda x, y: x[0, :8].sum(),
    "cumsum": lambda x, y: x.cumsum(1),
    "from_integers": lambda x, y: (torch.arange(1024, device=x.device) - 500).view(32, 32).to(x.dtype),
    "to_integers": lambda x, y: x.int(),
}


def applied(what, x, y):
    out = torch.full((32, 32), math.nan, device=x.device)
    _apply[1,](x, y, out, what)
    return out


def small_integers(device):
    """Their sums are exact in any order."""
    return torch.randint(-4, 5, (2, 32, 32), generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize("what", EXPECTED)
def test_bf16_gives_what_torch_gives(device, what):
    x, y = small_integers(device).bfloat16()
    if what not in ("dot", "sum", "total", "cumsum"):
        x, y = (3 * torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0))).bfloat16().to(device)
    assert torch.equal(applied(what, x, y), EXPECTED[what](x, y).float().expand(32, 32))


@pytest.mark.parametrize("dtype", FP8)
def test_a_dot_of_fp8_is_right_down_to_its_subnormals(device, dtype):
    x, y = small_integers(device).float()
    x *= torch.finfo(dtype).tiny / 4
    assert torch.equal(applied("dot", x.to(dtype), y.to(dtype)), x @ y)


@triton.jit
def _convert(source, target, N: tl.constexpr, ROUNDING: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(target + at, tl.load(source + at).to(target.dtype.element_ty, fp_downcast_rounding=ROUNDING))


def converted(values, dtype, rounding=None):
    out = torch.empty_like(values, dtype=dtype)
    _convert[1,](values, out, values.numel(), rounding)
    return out


def assert_same(got, expected):
    torch.testing.assert_close(got.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, *FP8])
def test_casts_round_to_nearest_and_ties_to_even(device, dtype):
    codes = torch.arange(256, dtype=torch.uint8) if dtype in FP8 else torch.arange(-128, 128).short() * 255
    exact = codes.view(dtype).to(device)
    assert_same(converted(exact, torch.float32), exact)
    low, high = exact.float(), (codes + 1).view(dtype).float().to(device)
    between = torch.cat([low + share * (high - low) for share in (0.0, 0.49, 0.5, 0.51)])
    between = between.where(between.abs() <= torch.finfo(dtype).max, math.nan)
    assert_same(converted(between, dtype), between.to(dtype))


@pytest.mark.parametrize("dtype", FP8)
def test_what_is_too_large_for_fp8_saturates(device, dtype):
    most = torch.finfo(dtype).max
    values = torch.tensor([1e6, -1e6, most, -most], device=device)
    assert converted(values, dtype).tolist() == [most, -most, most, -most]


def test_a_cast_may_ask_to_round_towards_zero(device):
    values = torch.tensor([1.007, -1.007], device=device)
    assert converted(values, torch.bfloat16, "rtz").tolist() == [1.0, -1.0]


@triton.jit
def _scatter(values, out):
    at = tl.arange(0, 16)
    tl.atomic_add(out + at % 4, tl.load(values + at), at < 14)


def test_atomic_sums_of_bf16_may_meet_at_one_address(device):
    values, out = torch.arange(16.0, device=device).bfloat16(), torch.ones(4, device=device).bfloat16()
    _scatter[2,](values, out)
    assert out.tolist() == [49, 57, 37, 43]
