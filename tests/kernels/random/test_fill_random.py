import contextlib
import math
import random
from fractions import Fraction

import pytest
import torch

import tiletune
from support.layouts import any_view, random_words, unsigned
from tiletune.kernels.random.arguments import choose_key, key_from_seed
from tiletune.kernels.random.reference import fill_reference

KEY = 1019827666124465388
SEED_ZERO = 0x285619BFA53D96F7


def squares(counter, key=KEY):
    y = x = counter * key % 2**64
    for addend in (y, y + key, y, y + key):
        high, low = divmod((x * x + addend) % 2**64, 2**32)
        x = low << 32 | high
    return high


def words(n, device, **options):
    out = torch.empty(n, dtype=torch.uint32, device=device)
    return unsigned(tiletune.fill_random_(out, **options)).tolist()


@pytest.mark.parametrize(
    ("offset", "expected"),
    [
        (0, [1630087857, 3200678395, 865838936, 2150148059]),
        (12345678901234567890, [1556673414, 121328816, 3150860132, 1592362066]),
        (2**64 - 2, [2119564208, 437986398, 1630087857, 3200678395]),
    ],
)
def test_the_known_words(device, offset, expected):
    assert words(4, device, key=KEY, offset=offset) == expected
    assert words(512, device, key=KEY, offset=offset)[:4] == expected
    assert [squares(offset + j) for j in range(4)] == expected


@pytest.mark.parametrize(("n", "max_programs"), [(128, 1), (384, 1), (768, 2), (128, 2), (896, 2), (769, 2)])
def test_programs_loop_under_a_cap(device, n, max_programs):
    config = {"block": 128, "max_programs": max_programs}
    assert words(n, device, key=KEY, offset=5, config=config) == [squares(5 + j) for j in range(n)]


@pytest.mark.parametrize("key", [0x1_9E37_79B9, 0x9E3779B97F4A7C15, 0xFEDC_9E37_79B9_0000, KEY])
def test_a_good_key_and_offset_are_used_as_given(device, key):
    for offset in (1, 2**31, 2**32 - 9, 2**63 - 9):
        expected = [squares(offset + j, key) for j in range(20)]
        assert words(20, device, key=key, offset=offset, config={"block": 16}) == expected


@pytest.mark.parametrize(
    "key",
    [0, 1, 42, 1234, 2**32 - 1, 2**40, 2**56 + 3, 2**63 + 1, 2**64 // 3, 2**64 - 1, (KEY << 32) % 2**64],
)
def test_a_poor_key_is_refused_in_favour_of_seed(device, key):
    with pytest.raises(tiletune.InputError, match=f"^key {key} .* seed={key}"):
        words(4, device, key=key)


def test_a_key_whose_words_repeat_is_refused_and_a_random_one_is_not():
    chance, out, accepted = random.Random(0), torch.empty(4096, dtype=torch.int32), 0
    for _ in range(1000):
        choose_key(None, chance.getrandbits(64))
        sparse = sum(chance.choice([-1, 1]) * chance.getrandbits(4) << chance.randrange(64) for _ in range(2))
        with contextlib.suppress(tiletune.InputError):
            fill_reference(out, key=sparse % 2**64)
            assert len(out.unique()) >= len(out) - 2, hex(sparse % 2**64)
            accepted += 1
    assert 0 < accepted < 1000


@pytest.mark.parametrize(("block", "max_programs"), [(16, 3), (1024, 1), (1024, 2), (1024, 1000)])
def test_awkward_sizes(device, block, max_programs):
    for n in (0, 1, 17, 257, block, block + 1, 2 * block + 515):
        buffer = torch.zeros(n + 300, dtype=torch.int32, device=device)
        tiletune.fill_random_(buffer[:n], key=KEY, config={"block": block, "max_programs": max_programs})
        assert unsigned(buffer).tolist() == [squares(j) for j in range(n)] + [0] * 300


@any_view
def test_awkward_strides_count_in_row_major_order(device, view):
    buffer, expected = random_words((6, 10, 48), device), random_words((6, 10, 48), device)
    tiletune.fill_random_(view(buffer), key=KEY, offset=9, config={"max_programs": 2})
    flat = torch.tensor([squares(9 + j) for j in range(view(buffer).numel())], dtype=torch.int64)
    view(expected).copy_(flat.int().view(view(buffer).shape))
    assert torch.equal(buffer, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("low", "high"), [(0.0, 1.0), (-0.3, 2.1)])
def test_floats_are_one_fma_of_the_signed_word(device, dtype, low, high):
    signed = torch.tensor([squares(j) for j in range(600)]).int().float().tolist()
    scale, centre = map(Fraction, torch.tensor([(high - low) / 2**32, (low + high) / 2]).tolist())
    expected = torch.tensor([float(Fraction(word) * scale + centre) for word in signed]).to(dtype)
    for fill in (tiletune.fill_random_, fill_reference):
        out = torch.empty(600, dtype=dtype, device=device)
        fill(out, key=KEY, low=low, high=high)
        assert torch.equal(out.cpu(), expected)


def test_seeds_give_distinct_keys_of_the_recommended_kind():
    seeds = [*range(-50, 50), 2**64, 2**64 - 1, 2**64 + 1, 10**5000]
    keys = {key_from_seed(seed) for seed in seeds}
    assert len(keys) == len(seeds)
    for key in keys:
        digits = f"{key:016x}"
        assert key % 2 and "0" not in digits
        assert len(set(digits[:8])) == len(set(digits[8:])) == 8


def test_a_seed_keeps_its_key_from_release_to_release(device):
    assert key_from_seed(0) == SEED_ZERO
    assert words(4, device, seed=0) == words(4, device, key=SEED_ZERO)


def test_small_seeds_give_uniform_and_unrelated_streams(device):
    n = 2**14
    streams = torch.stack([tiletune.fill_random_(torch.empty(n, device=device), seed=s) for s in range(3)])
    gaps = streams.sort().values - torch.linspace(0, 1, n, device=device)
    assert gaps.abs().max() < 2 / math.sqrt(n)
    assert torch.corrcoef(streams).triu(1).abs().max() < 4 / math.sqrt(n)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("seed or key", {"key": None}),
        ("seed or key, not both", {"seed": 1}),
        ("seed", {"seed": 1.5, "key": None}),
        ("key", {"key": 2**64}),
        ("key", {"key": -1}),
        ("offset", {"offset": -1}),
        ("offset", {"offset": 2**64}),
        ("low", {"low": 2.0}),
        ("low", {"low": math.nan}),
        ("high", {"high": math.inf}),
        ("high must fit", {"high": 1e6}),
        ("max_programs", {"config": {"max_programs": 0}}),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(device, message, options):
    out = torch.zeros(8, dtype=torch.float16, device=device)
    with pytest.raises(tiletune.InputError, match=message):
        tiletune.fill_random_(out, **{"key": KEY, **options})
    assert not out.any()


def test_a_bad_out_is_named(device):
    x = torch.zeros(8, device=device)
    for out in (x.double(), x.expand(2, 8), x.to("meta"), None):
        with pytest.raises(tiletune.InputError, match=r"^out "):
            tiletune.fill_random_(out, seed=0)
    with pytest.raises(tiletune.InputError, match="low and high are for floats"):
        tiletune.fill_random_(x.int(), seed=0, high=10)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", "capped", "transposed"])
def test_elements_beyond_int32(device, layout):
    rows, columns = 2049, 2**20 + 1
    out = torch.zeros(rows * columns, dtype=torch.int32, device=device)
    out = out.view(columns, rows).T if layout == "transposed" else out.view(rows, columns)
    tiletune.fill_random_(out, key=KEY, config={"max_programs": 1000} if layout == "capped" else None)
    for row in (0, 1024, 2047, 2048):
        expected = torch.empty(columns, dtype=torch.int32, device=device)
        fill_reference(expected, key=KEY, offset=row * columns)
        assert torch.equal(out[row], expected)
