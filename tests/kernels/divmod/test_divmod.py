import random

import pytest
import torch
import triton
import triton.language as tl

import tiletune
from support.cross_compile import cross_compile
from support.layouts import any_view, random_words, unsigned
from tiletune.kernels.divmod.device import divider, quotient, quotient_remainder, remainder
from tiletune.kernels.divmod.reference import divmod_reference

EDGES = [1, 2, 3, 7, 16, 35, 641, 65_537, 2**31 - 1, 2**31, 2**31 + 1, 2**32 - 2, 2**32 - 1]


@triton.jit
def users_kernel(x, out, by, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + index)
    times, rest = quotient_remainder(value, by)
    tl.store(out + index, quotient(value, by))
    tl.store(out + n + index, remainder(value, by))
    tl.store(out + 2 * n + index, times)
    tl.store(out + 3 * n + index, rest)


def divide_in_users_kernel(x, divisor):
    out, block = x.new_empty(4, len(x)), min(len(x), 4096)
    users_kernel[(len(x) // block,)](x, out, divider(divisor), len(x), block)
    return out


def assert_divides(x, divisor, **options):
    times, rest = tiletune.fast_divmod(x, divisor, **options)
    assert (times.dtype, times.shape) == (rest.dtype, rest.shape) == (x.dtype, x.shape)
    assert torch.equal(unsigned(times), unsigned(x) // divisor)
    assert torch.equal(unsigned(rest), unsigned(x) % divisor)


@pytest.mark.parametrize("count", [2**12, pytest.param(2**20, marks=pytest.mark.gpu)])
def test_small_divisors_are_exact_through_the_separate_and_the_joint_functions(device, count):
    x = torch.arange(count, dtype=torch.int32, device=device)
    for divisor in range(1, 127):
        expected = torch.stack([x // divisor, x % divisor] * 2)
        assert torch.equal(divide_in_users_kernel(x.view(torch.uint32), divisor).view(torch.int32), expected)
        assert_divides(x, divisor, config={"block": 4096})


@pytest.mark.parametrize(("n", "divisor"), [(3758096384, 7), (2348810240, 35)])
def test_the_top_of_the_range_is_exact(device, n, divisor):
    x = torch.tensor([n], dtype=torch.uint32).to(device)
    assert tuple(unsigned(part).item() for part in tiletune.fast_divmod(x, divisor)) == divmod(n, divisor)


@pytest.mark.parametrize("dtype", [torch.uint32, torch.int32])
def test_numbers_beside_multiples_of_any_divisor_are_exact(device, dtype):
    chance = random.Random(0)
    for divisor in EDGES + [chance.randrange(1, 2**bits) for bits in range(8, 33, 2)]:
        multiples = (0, divisor, 2**31 // divisor * divisor, (2**32 - 1) // divisor * divisor)
        numbers = torch.tensor([(m + step) % 2**32 for m in multiples for step in (-2, -1, 0, 1)])
        x = numbers.int().to(device).view(dtype)
        assert_divides(x, divisor)
        expected = torch.stack([numbers // divisor, numbers % divisor] * 2)
        assert torch.equal(unsigned(divide_in_users_kernel(x, divisor)).cpu(), expected)


@pytest.mark.parametrize("block", [16, 1024])
def test_awkward_sizes(device, block):
    for n in (0, 1, 15, 17, 255, 257, block, block + 1, 2 * block + 515):
        assert_divides(random_words((n,), device), 1_000_003, config={"block": block})


@any_view
def test_awkward_strides(device, view):
    buffer = random_words((6, 10, 48), device)
    assert_divides(view(buffer), 35)
    assert torch.equal(buffer, random_words((6, 10, 48), device))


def test_an_expanded_tensor_is_read(device):
    assert_divides(random_words((3, 1, 16), device).expand(3, 50, 16), 7)


def test_the_reference_reads_bits_as_unsigned(device):
    x = random_words((5, 7), device).T.view(torch.uint32)
    times, rest = divmod_reference(x, 2**31 + 1)
    assert torch.equal(unsigned(times), unsigned(x) // (2**31 + 1))
    assert torch.equal(unsigned(rest), unsigned(x) % (2**31 + 1))


def calls_with_many_divisors():
    for divisor in EDGES:
        divide_in_users_kernel(torch.empty(64, dtype=torch.uint32), divisor)


def test_a_new_divisor_does_not_recompile_a_users_kernel():
    launches = cross_compile(calls_with_many_divisors, ["sm_90"])["sm_90"]
    assert len(launches) == len(EDGES)
    assert len({launch.hash for launch in launches}) == 1


@pytest.mark.parametrize("divisor", [0, -3, 2**32, 2.0, True, None, "7", torch.tensor(7)])
def test_a_bad_divisor_is_named(device, divisor):
    with pytest.raises(tiletune.InputError, match="divisor"):
        tiletune.fast_divmod(random_words((4,), device), divisor)


@pytest.mark.parametrize(
    "x", [[1, 2], torch.zeros(2, dtype=torch.int64), torch.zeros(2, dtype=torch.int32, device="meta")]
)
def test_a_bad_x_is_named(x):
    with pytest.raises(tiletune.InputError, match=r"^x "):
        tiletune.fast_divmod(x, 7)


@pytest.mark.gpu
def test_elements_beyond_int32(device):
    """The input is one row, repeated: two results of this size leave no room for a third tensor."""
    row = random_words((2**20 + 8,), device)
    times, rest = tiletune.fast_divmod(row.expand(2049, -1), 35)
    assert times.numel() > 2**31
    for result, expected in ((times, unsigned(row) // 35), (rest, unsigned(row) % 35)):
        assert all(bool((part == expected.int()).all()) for part in result.split(256))
