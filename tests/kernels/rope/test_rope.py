import math

import pytest
import torch

import tiletune
from support.layouts import assert_rounded_once, random_floats
from tiletune.kernels.rope.reference import rope_reference

both_styles = pytest.mark.parametrize("style", ["interleaved", "half"])


def turned(heads, positions, style="interleaved", base=10_000, width=None):
    """The definition, as a product of complex numbers in f64."""
    width = width or heads.shape[2]
    pair = torch.arange(width // 2, device=heads.device)
    real, imaginary = (pair, pair + width // 2) if style == "half" else (2 * pair, 2 * pair + 1)
    angles = positions.to(heads.device)[:, None, None] * base ** (-2 * pair.double() / width)
    result = heads.to(torch.float64, copy=True)
    product = torch.complex(result[..., real], result[..., imaginary]) * torch.polar(angles * 0 + 1, angles)
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result


def assert_turns(q, k=None, *, offset=3, style="interleaved", rotary_dim=None, config=None):
    tensors, positions = [q] if k is None else [q, k], torch.arange(len(q)) + offset
    expected = [turned(heads, positions, style, width=rotary_dim) for heads in tensors]
    tiletune.rope_(q, k, offset=offset, style=style, rotary_dim=rotary_dim, config=config)
    for heads, truth in zip(tensors, expected, strict=True):
        assert_rounded_once(heads, truth, 2e-6)


@pytest.mark.parametrize(("tokens", "heads"), [(1, 1), (1, 2), (1, 6), (2, 6)])
def test_the_known_answers(device, tokens, heads):
    q = torch.tensor([1.0, 2.0], device=device).repeat(tokens, heads, 32)
    expected = turned(q, torch.arange(tokens) + 7, base=50_000)
    assert tiletune.rope_(q, offset=7, base=50_000)[0] is q
    assert_rounded_once(q, expected)
    for head in q[0]:
        assert head[:4].tolist() == pytest.approx([-0.560071, 2.164791, 2.198216, -0.409688], abs=2e-6)


@both_styles
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_q_and_k_of_a_fused_buffer_turn_and_v_stays(device, dtype, style):
    qkv = random_floats((5, 10, 64), device, dtype)
    v = qkv[:, 8:].clone()
    assert_turns(qkv[:, :6], qkv[:, 6:8], style=style)
    assert torch.equal(qkv[:, 8:], v)


@both_styles
@pytest.mark.parametrize(("head_dim", "width"), [(2, 2), (6, 6), (7, 4), (80, 24), (96, 96), (300, 300)])
def test_awkward_widths(device, head_dim, width, style):
    q, k = (random_floats((3, heads, head_dim), device, torch.float16, seed=heads) for heads in (5, 2))
    rest = q[..., width:].clone()
    assert_turns(q, k, style=style, rotary_dim=width)
    assert torch.equal(q[..., width:], rest)


@both_styles
@pytest.mark.parametrize(("block_tokens", "block_heads", "num_warps"), [(1, 1, 8), (4, 2, 1), (8, 16, 4)])
def test_awkward_tiles(device, block_tokens, block_heads, num_warps, style):
    config = {"block_tokens": block_tokens, "block_heads": block_heads, "num_warps": num_warps}
    assert_turns(
        random_floats((5, 3, 32), device), random_floats((5, 2, 32), device), style=style, config=config
    )


@both_styles
@pytest.mark.parametrize(
    "view",
    [lambda x: x[:5, :, :16], lambda x: x[:, :5, :16].transpose(0, 1), lambda x: x[1:, ::2, 1:33:2]],
    ids=["sliced", "heads first", "unaligned with gaps"],
)
def test_awkward_strides(device, view, style):
    buffer, original = random_floats((6, 7, 40), device), random_floats((6, 7, 40), device)
    assert_turns(view(buffer), random_floats((5, 2, 16), device), style=style)
    view(original).copy_(view(buffer))
    assert torch.equal(buffer, original)


@pytest.mark.parametrize(("tokens", "q_heads", "kv_heads"), [(0, 2, 2), (2, 0, 2), (2, 2, 0), (2, 0, 0)])
def test_awkward_empty_tensors(device, tokens, q_heads, kv_heads):
    assert_turns(random_floats((tokens, q_heads, 8), device), random_floats((tokens, kv_heads, 8), device))


@pytest.mark.parametrize("offset", [131_072, 1_000_000, 2**31 + 5])
def test_far_positions_stay_within_1e_5_of_f64(device, offset):
    q = random_floats((4, 2, 128), device)
    expected = turned(q, torch.arange(4) + offset)
    tiletune.rope_(q, offset=offset)
    assert (q - expected).abs().max() < 1e-5


def test_position_zero_changes_nothing(device):
    q = random_floats((1, 2, 64), device)
    assert torch.equal(tiletune.rope_(q.clone())[0], q)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_awkward_positions(device, dtype):
    positions = torch.tensor([9, 0, 1_000_000, 9, -4], dtype=dtype, device=device).repeat_interleave(2)[::2]
    q = random_floats((5, 3, 64), device)
    expected = turned(q, positions)
    tiletune.rope_(q, positions=positions)
    assert_rounded_once(q, expected, 2e-6)


def table(rows, width, device):
    angles = torch.arange(rows)[:, None] * 500.0 ** (-torch.arange(0, width, 2).double() / width)
    return torch.cat([angles.cos(), angles.sin()], dim=1).float().to(device)


@both_styles
@pytest.mark.parametrize("rope", [tiletune.rope_, rope_reference], ids=["kernel", "reference"])
def test_awkward_tables_give_the_angles_and_the_width(device, rope, style):
    cos_sin, positions = table(20, 12, device), torch.arange(17, 20, device=device)
    for options in (
        {"cos_sin": cos_sin, "offset": 17},
        {"cos_sin": cos_sin.T.contiguous().T, "positions": positions},
    ):
        q = random_floats((3, 2, 16), device)
        expected = turned(q, positions, style, base=500, width=12)
        rope(q, style=style, **options)
        assert_rounded_once(q, expected)


def test_awkward_positions_outside_the_table_give_nan(device):
    q = random_floats((4, 2, 8), device)
    tiletune.rope_(q, cos_sin=table(5, 8, device), positions=torch.tensor([-1, 4, 5, 2**40], device=device))
    assert q.isnan().sum(dim=(1, 2)).tolist() == [16, 0, 16, 16]


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("^q ", lambda q: {"q": q[0]}),
        ("^q ", lambda q: {"q": q.double()}),
        ("^q ", lambda q: {"q": q[:1].expand(3, 2, 8)}),
        ("^k ", lambda q: {"k": q.half()}),
        ("^k ", lambda q: {"k": q[1:].clone()}),
        ("^k ", lambda q: {"k": q.to("meta")}),
        ("^k ", lambda q: {"k": q}),
        ("^positions ", lambda q: {"positions": q[:, 0, 0]}),
        ("^positions ", lambda q: {"positions": q[0, :, 0].long()}),
        ("positions or offset", lambda q: {"positions": q[:, 0, 0].long(), "offset": 1}),
        ("^offset ", lambda q: {"offset": -1}),
        ("^offset ", lambda q: {"offset": 1.5}),
        ("^base ", lambda q: {"base": 0}),
        ("^base ", lambda q: {"base": math.nan}),
        ("^rotary_dim ", lambda q: {"rotary_dim": 3}),
        ("^rotary_dim ", lambda q: {"rotary_dim": 10}),
        ("^rotary_dim ", lambda q: {"rotary_dim": 0}),
        ("^style ", lambda q: {"style": "neox"}),
        ("^style must be given with scaling", lambda q: {"style": None, "scaling": {"rope_theta": 200}}),
        ("^scaling ", lambda q: {"scaling": "yarn"}),
        ("^scaling has rope_type 'dynamic'", lambda q: {"scaling": {"rope_type": "dynamic", "factor": 2}}),
        ("^scaling has no rope_type", lambda q: {"scaling": {"factor": 2}}),
        ("^scaling needs factor", lambda q: {"scaling": {"rope_type": "linear"}}),
        ("^factor in scaling", lambda q: {"scaling": {"rope_type": "linear", "factor": -1}}),
        ("^base .*rope_theta", lambda q: {"base": 100, "scaling": {"rope_theta": 200}}),
        ("^rotary_dim .*partial", lambda q: {"rotary_dim": 8, "scaling": {"partial_rotary_factor": 0.5}}),
        ("^cos_sin ", lambda q: {"cos_sin": table(9, 8, q.device).half()}),
        ("^cos_sin ", lambda q: {"cos_sin": table(9, 10, q.device)}),
        ("^cos_sin ", lambda q: {"cos_sin": table(9, 8, q.device), "rotary_dim": 4}),
        ("^cos_sin has 9 rows", lambda q: {"cos_sin": table(9, 8, q.device), "offset": 7}),
        ("cos_sin or base", lambda q: {"cos_sin": table(9, 8, q.device), "base": 500}),
        ("block_heads", lambda q: {"config": {"block_heads": 3}}),
        ("block_tokens", lambda q: {"config": {"block_tokens": 256, "block_heads": 256}}),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(device, message, arguments):
    q = random_floats((3, 2, 8), device)
    with pytest.raises(tiletune.InputError, match=message):
        tiletune.rope_(**{"q": q, "style": "half", **arguments(q)})
    assert torch.equal(q, random_floats((3, 2, 8), device))


@pytest.mark.gpu
@both_styles
def test_elements_beyond_int32(device, style):
    tokens = 2**18 + 3
    q, k = (random_floats((tokens, heads, 128), device, torch.bfloat16) for heads in (64, 8))
    sample = torch.tensor([0, 1, 2**17, 2**18 - 1, 2**18, tokens - 1], device=device)
    expected = [turned(heads[sample], sample, style) for heads in (q, k)]
    tiletune.rope_(q, k, style=style)
    for heads, truth in zip((q, k), expected, strict=True):
        assert_rounded_once(heads[sample], truth, 2e-6)
