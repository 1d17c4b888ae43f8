import pytest
import torch

from tiletune.autotune.measure.expectation import Expectation, MismatchError
from tiletune.autotune.values.errors import KernelError

every_fp8 = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])


def product(rows, seed=0):
    """A product in f32, and the same with a rounding to bf16 on the way."""
    a, b = torch.randn(2, rows, 64, generator=torch.Generator().manual_seed(seed))
    return a @ b.T, (a.bfloat16() @ b.bfloat16().T).float()


@every_fp8
@pytest.mark.parametrize("gain", [1.15, 0.85])
@pytest.mark.parametrize("rows", [8, 128])
def test_an_fp8_output_that_is_off_everywhere_fails(dtype, gain, rows):
    precise, plain = product(rows)
    expected = Expectation("output", plain.to(dtype), precise.to(dtype), None)
    with pytest.raises(MismatchError, match="off"):
        expected.check((gain * precise).to(dtype))


@every_fp8
def test_an_fp8_output_that_is_one_step_off_everywhere_fails(dtype):
    right = (1 + torch.rand(256, generator=torch.Generator().manual_seed(0))).to(dtype)
    with pytest.raises(MismatchError, match="on average"):
        Expectation("output", right, right, None).check((right.view(torch.uint8) + 1).view(dtype))


@every_fp8
@pytest.mark.parametrize("rows", [1, 2, 4, 64])
def test_an_fp8_output_may_round_the_other_way_near_a_tie(dtype, rows):
    errors = []
    for seed in range(50):
        precise, rounded = (result.to(dtype) for result in product(rows, seed))
        errors.append(Expectation("output", precise, precise, None).check(rounded))
    assert max(errors) > 0 or rows == 1


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2])
def test_scales_and_packed_floats_must_match_exactly(dtype):
    codes = torch.arange(100, 132, dtype=torch.uint8)
    expected = Expectation("output", codes.view(dtype), codes.view(dtype), None)
    assert expected.check(codes.view(dtype)) == 0
    codes[5] += 1
    with pytest.raises(MismatchError, match="1 of 32"):
        expected.check(codes.view(dtype))


def test_a_mean_tolerance_lets_a_few_elements_stray_but_not_all():
    right = torch.ones(100)
    expected = Expectation("output", right, right, {"worst": 0.2, "mean": 0.01})
    assert expected.check(right.index_fill(0, torch.arange(5), 1.125)) == 0.125
    with pytest.raises(MismatchError, match=r"off by 2% on average, and at most 1% is allowed"):
        expected.check(1.02 * right)
    with pytest.raises(MismatchError, match="1 of 100"):
        expected.check(right.index_fill(0, torch.tensor(3), 1.25))


@pytest.mark.parametrize(
    ("tolerance", "cause"),
    [
        ({"mean": 0.01}, "no bound for one element"),
        ({"worst": 0.1, "mean": -1}, "not negative"),
        ({"max": 1}, "worst"),
    ],
)
def test_a_tolerance_that_makes_no_sense_is_refused(tolerance, cause):
    with pytest.raises(KernelError, match=cause):
        Expectation("output", torch.ones(4), torch.ones(4), tolerance)
