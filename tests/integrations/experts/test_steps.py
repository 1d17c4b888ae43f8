import pytest
import torch
import torch.nn.functional as F

from support.cross_compile import cross_compile
from tiletune.integrations.experts import dispatch as dispatching
from tiletune.integrations.experts.combine import combine, combine_operator
from tiletune.integrations.experts.dispatch import dispatch, dispatch_operator
from tiletune.integrations.experts.gate import CLAMPED_SWIGLU, gate, gate_operator

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_dispatched(tokens, ids, experts):
    rows, offs, positions = dispatch(tokens, ids, experts)
    here = ((ids >= 0) & (ids < experts)).flatten()
    keys = torch.where(here, ids.flatten(), experts)
    order = keys.argsort(stable=True)
    assert torch.equal(offs, keys.bincount(minlength=experts + 1)[:experts].cumsum(0).int())
    assert torch.equal(positions.flatten(), torch.where(here, order.argsort(), -1).int())
    used = int(here.sum())
    assert torch.equal(rows[:used], tokens[order[:used] // ids.shape[1]])


@pytest.mark.parametrize(
    ("count", "top_k", "experts", "width"),
    [(0, 2, 4, 8), (1, 1, 1, 1), (1, 8, 128, 520), (7, 3, 5, 33), (180, 3, 9, 4)],
)
def test_rows_are_sorted_by_expert_and_then_by_token(device, count, top_k, experts, width):
    tokens = torch.randn(count, width, device=device).bfloat16()
    assert_dispatched(tokens, torch.randint(experts, (count, top_k), device=device), experts)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ids_of_other_devices_experts_get_no_row(device, dtype):
    ids = torch.tensor([[4, 0], [-1, 3], [4, 4], [0, 2**31 - 1]], dtype=dtype, device=device)
    assert_dispatched(torch.randn(4, 6, device=device), ids, 4)
    assert_dispatched(torch.randn(4, 6, device=device), torch.full_like(ids, 4), 4)


def test_strided_tokens_and_ids_are_dispatched(device):
    ids = torch.randint(4, (5, 6), device=device)[:, :2]
    assert_dispatched(torch.randn(6, 5, device=device).T, ids, 4)


def test_slots_tallied_by_chunks_get_the_same_rows(device, monkeypatch):
    monkeypatch.setattr(dispatching, "ONE_CHUNK_SLOTS", 0)
    assert_dispatched(torch.randn(700, 2, device=device), torch.randint(12, (700, 3), device=device), 11)


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "experts"), [(512, 128), (513, 128), (8192, 128), (70_001, 256), (999, 7)])
def test_many_tokens_are_dispatched(device, count, experts):
    tokens = torch.randn(count, 200, device=device).bfloat16()
    assert_dispatched(tokens, torch.randint(experts + 1, (count, 8), device=device), experts)


def assert_rounded_once(got, exact):
    """Half a unit in the last place, and a little for the f32 arithmetic before it."""
    torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(got.dtype).eps / 2 + 4e-6, atol=4e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["silu", "relu", "gelu"])
def test_the_gate_multiplies_one_activated_half_by_the_other(device, dtype, activation):
    gate_up = torch.randn(11, 2 * 261, device=device).to(dtype)
    first, second = gate_up.double().chunk(2, dim=1)
    assert_rounded_once(gate(gate_up, activation, 0.0, 0.0), getattr(F, activation)(first) * second)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_clamped_gate_reads_alternating_columns(device, dtype):
    gate_up = (3 * torch.randn(11, 2 * 261, device=device)).to(dtype)
    first, second = gate_up[:, ::2].double().clamp(max=2.5), gate_up[:, 1::2].double().clamp(-2.5, 2.5)
    exact = (second + 1) * first * torch.sigmoid(1.702 * first)
    assert_rounded_once(gate(gate_up, CLAMPED_SWIGLU, 1.702, 2.5), exact)


def test_clamping_does_not_hide_a_nan(device):
    gate_up = torch.tensor([[torch.nan, 1.0, 1.0, torch.nan]], device=device)
    assert gate(gate_up, CLAMPED_SWIGLU, 1.702, 7.0).isnan().all()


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


def test_the_steps_are_sound_operators(device):
    tokens, ids = torch.randn(3, 8, device=device), torch.randint(4, (3, 2), device=device)
    rows, _, positions = dispatch(tokens, ids, 4)
    torch.library.opcheck(dispatch_operator, (tokens, ids, 4))
    torch.library.opcheck(gate_operator, (rows, "silu", 0.0, 0.0))
    torch.library.opcheck(combine_operator, (rows, positions, torch.rand(3, 2, device=device), torch.float16))


def steps_of_a_layer():
    for count in (1, 2, 7, 513, 1024):
        ids = torch.empty(count, 8, dtype=torch.int64)
        rows, _, positions = dispatch(torch.empty(count, 2048, dtype=torch.bfloat16), ids, 128)
        gate(rows, "silu", 0.0, 0.0)
        gate(rows, CLAMPED_SWIGLU, 1.702, 7.0)
        combine(rows, positions, torch.empty(count, 8, dtype=torch.bfloat16), torch.bfloat16)


def test_the_steps_compile_once_for_all_token_counts_with_wide_accesses_and_no_spills():
    launches = cross_compile(steps_of_a_layer, ["sm_90", "gfx942"])
    for target in launches.values():
        names = sorted({launch.hash: launch.name for launch in target}.values())
        assert names == ["_combine", "_dispatch", "_dispatch", "_gate", "_gate", "_tally"]
    for kernel in {launch.hash: launch for launch in launches["sm_90"]}.values():
        assert kernel.spills == 0
        assert kernel.name == "_tally" or (
            "ld.global.v4" in kernel.assembly and "st.global.v4" in kernel.assembly
        )
