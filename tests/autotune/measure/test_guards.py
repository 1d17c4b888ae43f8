import pytest
import torch

from tiletune.autotune.measure.guards import Poisoning, guarded_copy


@torch.library.custom_op("guards_test::fill", mutates_args=())
def fill(like: torch.Tensor, *, count: int) -> torch.Tensor:
    out = torch.empty_like(like)
    out.as_strided([count], [1]).fill_(1.0)
    return out


every_spelling = pytest.mark.parametrize(
    "operator", [fill, torch.ops.guards_test.fill, torch.ops.guards_test.fill.default]
)


@every_spelling
def test_what_a_custom_operator_leaves_unwritten_is_poison(device, operator):
    like = torch.zeros(64, device=device)
    operator(like, count=64)  # leaves the right answer in a free block
    with Poisoning(device) as poisoning:
        out = operator(like, count=48)
    assert out.isnan().tolist() == [False] * 48 + [True] * 16
    assert poisoning.breach() is None


@every_spelling
def test_a_custom_operators_write_past_the_end_is_seen(device, operator):
    like = torch.zeros(64, device=device)
    with Poisoning(device) as poisoning:
        operator(like, count=66)
    assert "8 bytes past the end" in poisoning.breach()


@pytest.mark.parametrize(
    "name",
    [
        *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("float16", "bfloat16", "float32", "float64", "complex64"),
    ],
)
def test_poison_and_guard_zones_read_as_nan_in_every_float(device, name):
    with Poisoning(device):
        fresh = torch.empty(8, dtype=getattr(torch, name), device=device)
    for tensor in (fresh, guarded_copy(fresh, 31)):
        assert tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64).isnan().all()
