import pytest
import torch
import torch.nn.functional as F

from tiletune.kernels.experts import sort as sorting
from tiletune.kernels.experts.combine import combine, combine_operator
from tiletune.kernels.experts.rows import CopyRows, gate
from tiletune.kernels.experts.sort import sort, sort_operator
from tiletune.kernels.gemm.problem import Gate

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_sorted(ids, experts):
    offs, positions, slots, tokens = sort(ids, experts)
    here = ((ids >= 0) & (ids < experts)).flatten()
    keys = torch.where(here, ids.flatten(), experts)
    order = keys.argsort(stable=True)
    assert torch.equal(offs, keys.bincount(minlength=experts + 1)[:experts].cumsum(0).int())
    assert torch.equal(positions.flatten(), torch.where(here, order.argsort(), -1).int())
    assert torch.equal(slots, order.int())
    assert torch.equal(tokens, order.int() // ids.shape[1])


@pytest.mark.parametrize(
    ("count", "top_k", "experts"), [(0, 2, 4), (1, 1, 1), (1, 8, 40), (7, 3, 5), (180, 3, 9)]
)
def test_rows_are_sorted_by_expert_and_then_by_token(device, count, top_k, experts):
    assert_sorted(torch.randint(experts, (count, top_k), device=device), experts)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ids_of_other_devices_experts_sort_last(device, dtype):
    ids = torch.tensor([[4, 0], [-1, 3], [4, 4], [0, 2**31 - 1]], dtype=dtype, device=device)
    assert_sorted(ids, 4)
    assert_sorted(torch.full_like(ids, 4), 4)


def test_strided_ids_are_sorted(device):
    assert_sorted(torch.randint(4, (5, 6), device=device)[:, :2], 4)


def test_slots_tallied_by_chunks_get_the_same_rows(device, monkeypatch):
    monkeypatch.setattr(sorting, "FEW_SLOTS", ())
    assert_sorted(torch.randint(-1, 72, (700, 3), device=device), 70)


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "experts"), [(512, 128), (513, 128), (8192, 128), (70_001, 256), (999, 7)])
def test_many_tokens_are_sorted(device, count, experts):
    assert_sorted(torch.randint(experts + 1, (count, 8), device=device), experts)


def test_rows_are_copied_from_their_tokens(device):
    x, ids = torch.randn(1030, 5, device=device).T, torch.randint(-1, 4, (5, 3), device=device)
    offs, positions, _, tokens = sorting.sort(ids, 4)
    assert torch.equal(CopyRows(x, 3)(x, positions)[: offs[-1]], x[tokens[: offs[-1]]])


def assert_rounded_once(got, exact):
    """Half a unit in the last place, and a little for the f32 arithmetic before it."""
    torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(got.dtype).eps / 2 + 4e-6, atol=4e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["silu", "relu", "gelu"])
def test_the_gate_multiplies_one_activated_half_by_the_other(device, dtype, activation):
    gate_up = torch.randn(11, 2 * 261, device=device).to(dtype)
    first, second = gate_up.double().chunk(2, dim=1)
    assert_rounded_once(
        gate(gate_up, Gate(activation, False, 0.0, 0.0)), getattr(F, activation)(first) * second
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_clamped_gate_reads_alternating_columns(device, dtype):
    gate_up = (3 * torch.randn(11, 2 * 261, device=device)).to(dtype)
    first, second = gate_up[:, ::2].double().clamp(max=2.5), gate_up[:, 1::2].double().clamp(-2.5, 2.5)
    exact = (second + 1) * first * torch.sigmoid(1.702 * first)
    assert_rounded_once(gate(gate_up, Gate("clamped_swiglu", True, 1.702, 2.5)), exact)


def test_clamping_does_not_hide_a_nan(device):
    gate_up = torch.tensor([[torch.nan, 1.0, 1.0, torch.nan]], device=device)
    assert gate(gate_up, Gate("clamped_swiglu", True, 1.702, 7.0)).isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_combining_sums_the_weighted_rows_of_each_token(device, dtype):
    rows, weights = torch.randn(15, 1030, device=device).to(dtype), torch.rand(5, 3, device=device).to(dtype)
    positions = torch.randperm(15, device=device).view(5, 3).int()
    exact = (rows.double()[positions] * weights.double()[..., None]).sum(1)
    assert_rounded_once(combine(rows, positions, weights, dtype), exact)


def test_a_slot_without_a_row_adds_nothing_whatever_its_weight(device):
    rows = torch.tensor([[3.0], [torch.nan]], device=device)
    positions = torch.tensor([[-1, 0]], dtype=torch.int32, device=device)
    weights = torch.tensor([[torch.nan, 2.0]], device=device)
    assert combine(rows, positions, weights, torch.float32).item() == 6
    assert combine(rows, positions, None, torch.float32).item() == 3


def test_the_steps_are_sound_operators(device):
    rows, ids = torch.randn(6, 8, device=device), torch.randint(4, (3, 2), device=device)
    positions = sort(ids, 4).positions
    torch.library.opcheck(sort_operator, (ids, 4))
    torch.library.opcheck(combine_operator, (rows, positions, torch.rand(3, 2, device=device), torch.float16))


def test_a_compiled_sort_refuses_lazily_negated_ids(device):
    ids = torch._neg_view(-torch.tensor([[0, 1], [2, 3]], device=device))
    with pytest.raises(Exception, match="ids is lazily negated"):
        torch.compile(lambda ids: sort_operator(ids, 4), backend="aot_eager", fullgraph=True)(ids)
