import pytest
import torch
import triton
import triton.language as tl

from support.dropin import latest, statuses, tuned, winner
from tiletune.autotune.dropin import access, compiling, undoable_launches

pytestmark = pytest.mark.filterwarnings("ignore:.*is on record as wrong")
N = 1000
FAULTS = {
    "a slightly wrong value": 1,
    "an unwritten tail": 2,
    "an unwritten output": 3,
    "a changed input": 4,
    "a NaN": 5,
    "one wrong element": 6,
}


@triton.jit
def double(x, out, n, MODE: tl.constexpr):
    """Right where MODE is 0 or less."""
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    value = tl.load(x + at, at < n) * (2.002 if MODE == 1 else 2.0)
    if MODE == 5:
        value = tl.where(at == 9, float("nan"), value)
    if MODE == 6:
        value = tl.where(at == 9, value + 1, value)
    if MODE == 4:
        tl.store(x + at, value, at == 0)
    if MODE != 3:
        tl.store(out + at, value, at < (n - 8 if MODE == 2 else n))


def data(device, dtype=torch.float32):
    return torch.randn(N, generator=torch.Generator().manual_seed(0)).to(device, dtype)


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_fastest_does_not_win_if_it_differs_from_the_majority(fault, device, db):
    x, out = data(device), torch.zeros(N, device=device)
    with pytest.warns(RuntimeWarning, match=f"MODE={fault} .* is on record as wrong"):
        tuned(double, "MODE", [-1, 0, fault])[(4,)](x, out, N)
    assert statuses(db, "MODE") == {-1: "ok", 0: "ok", fault: "wrong"}
    assert (winner(db).config["MODE"], winner(db).check) == (0, "majority")
    assert latest(db, "MODE")[fault].detail.startswith("x differs" if fault == 4 else "out differs")
    assert torch.equal(x, data(device))
    assert torch.equal(out, 2 * x)


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_vote_is_held_on_an_untested_triton_too(fault, device, db, monkeypatch):
    for module in (access, compiling, undoable_launches):
        monkeypatch.setattr(module, "IS_TESTED_TRITON", False)
    x = data(device)
    tuned(double, "MODE", [-1, 0, fault])[(4,)](x, out := 2 * x, N)
    assert statuses(db, "MODE") == {-1: "ok", 0: "ok", fault: "wrong"}
    assert torch.equal(out, 2 * data(device))


def test_the_first_configuration_is_not_taken_for_the_reference(device, db):
    tuned(double, "MODE", [3, 1, -2, -1, 0])[(4,)](data(device), torch.zeros(N, device=device), N)
    assert statuses(db, "MODE") == {3: "wrong", 1: "wrong", -2: "ok", -1: "ok", 0: "ok"}


@pytest.mark.parametrize("scale", [1, 0], ids=["an output that holds the answer", "zeros"])
def test_data_on_which_a_launch_changes_nothing_hides_no_fault(scale, device, db):
    x = data(device) * scale + 0.0
    out = 2 * x
    tuned(double, "MODE", [-1, 0, 3])[(4,)](x, out, N)
    assert statuses(db, "MODE")[3] == "wrong"
    assert torch.equal(x, data(device) * scale)
    assert torch.equal(out, 2 * x)


def test_garbage_in_the_unused_part_of_an_output_hides_no_fault(device, db):
    out = torch.tensor([1e30, float("nan")], device=device).repeat(N)
    tuned(double, "MODE", [-1, 0, 1])[(4,)](data(device), out, N)
    assert statuses(db, "MODE") == {-1: "ok", 0: "ok", 1: "wrong"}


def test_rounding_in_half_precision_is_no_fault(device, db):
    x = data(device, torch.float16)
    tuned(double, "MODE", [-1, 0, 1])[(4,)](x, torch.zeros_like(x), N)
    assert (winner(db).config["MODE"], winner(db).check) == (1, "majority")
    assert 0 < winner(db).error < 2e-3


def test_without_a_majority_the_record_says_unchecked(device, db):
    for _ in ("held", "read"):
        with pytest.warns(RuntimeWarning, match="no majority agrees on out"):
            tuned(double, "MODE", [1, 0])[(4,)](data(device), torch.zeros(N, device=device), N)
    assert statuses(db, "MODE") == {0: "ok", 1: "ok"}
    assert (winner(db).check, winner(db).detail) == ("unchecked", "no majority agrees on out")


@triton.jit
def block_sums(x, out, n, stride, ID: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0) * stride, tl.sum(tl.load(x + at, at < n, 0.0)))


@pytest.mark.parametrize("blocks", [(64, 128, 256), (64, 64, 128)])
def test_a_layout_that_follows_the_knobs_is_unchecked_and_not_wrong(blocks, device, db):
    kernel = tuned(triton.heuristics({"BLOCK": lambda args: blocks[args["ID"]]})(block_sums), "ID", [0, 1, 2])
    x, out = data(device), torch.zeros(16, device=device)
    kernel[lambda meta: (triton.cdiv(N, meta["BLOCK"]),)](x, out, N, 1)
    assert set(statuses(db, "ID").values()) == {"ok"}
    assert (winner(db).check, winner(db).detail) == ("unchecked", "the knobs change the layout of out")
    torch.testing.assert_close(out.sum(), x.sum(), rtol=1e-4, atol=1e-4)


@triton.jit
def relu_of_sum(x, out, n, SPLIT: tl.constexpr):
    at = tl.arange(0, 512)
    a, b = tl.load(x + at, at < n), tl.load(x + n + at, at < n)
    tl.store(out + at, tl.maximum(a, 0) + tl.maximum(b, 0) if SPLIT == 2 else tl.maximum(a + b, 0), at < n)


@pytest.mark.parametrize("masked", [0, -1e9])
def test_an_activation_applied_to_each_slice_is_wrong(masked, device, db):
    x = data(device)
    x[0] = masked
    tuned(relu_of_sum, "SPLIT", [0, 1, 2])[(1,)](x, torch.zeros(500, device=device), 500)
    assert statuses(db, "SPLIT") == {0: "ok", 1: "ok", 2: "wrong"}


@triton.jit
def count_on(pair, n, STEP: tl.constexpr):
    at = tl.arange(0, 8)
    tl.store(pair[1] + at, tl.load(pair[0] + at) + (STEP == 2))


def test_integers_must_be_equal_even_inside_a_tuple(device, db):
    x = torch.arange(8, device=device) + 2**60
    out = torch.zeros_like(x)
    tuned(count_on, "STEP", [0, 1, 2])[(1,)]((x, out), 8)
    assert statuses(db, "STEP") == {0: "ok", 1: "ok", 2: "wrong"}
    assert torch.equal(out, x)


LONG = 65552


@triton.jit
def copy(x, out, n, SHORT: tl.constexpr, ADD: tl.constexpr):
    """Right where SHORT is 0 or less."""
    at = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    value = tl.load(x + at, at < n)
    if ADD:
        value += tl.load(out + at, at < n)
    tl.store(out + at, value, at < n - (SHORT > 0) * SHORT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32, torch.int8])
@pytest.mark.parametrize("held", [torch.zeros_like, torch.clone], ids=["zeros", "the answer"])
def test_one_unwritten_element_among_many_is_seen(dtype, held, device, db):
    x = (torch.arange(LONG, device=device) % 100 + 1).to(dtype)
    tuned(copy, "SHORT", [-1, 0, 1])[(33,)](x, out := held(x), LONG, ADD=False)
    assert statuses(db, "SHORT") == {-1: "ok", 0: "ok", 1: "wrong"}
    assert latest(db, "SHORT")[1].detail.endswith("in 1 element, from index 65,551, which it does not write")
    assert torch.equal(out, x)


def test_one_that_leaves_out_a_zero_is_not_blamed_where_the_caller_zeroed_but_does_not_win(device, db):
    x = torch.arange(N - 1, -1, -1, device=device)
    tuned(copy, "SHORT", [-1, 0, 1])[(1,)](x, torch.zeros_like(x), N, ADD=False)
    assert set(statuses(db, "SHORT").values()) == {"ok"}
    assert winner(db).config["SHORT"] == 0


def test_a_small_step_in_place_that_misses_a_tail_is_seen(device, db):
    step, weights = torch.full((N,), 2**-14, device=device), torch.ones(N, device=device)
    tuned(copy, "SHORT", [-1, 0, 8])[(1,)](step, weights, N, ADD=True)
    assert statuses(db, "SHORT") == {-1: "ok", 0: "ok", 8: "wrong"}
    assert torch.equal(weights, 1 + step)


@triton.jit
def ones(out, n, ODD: tl.constexpr):
    at = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    tl.store(out + at, tl.where(at == ODD, 1.5, 1.0), at < n)


def test_one_wrong_element_does_not_hide_in_the_rms_of_many(device, db):
    tuned(ones, "ODD", [-2, -1, 9])[(33,)](torch.zeros(LONG, device=device, dtype=torch.float16), LONG)
    assert statuses(db, "ODD") == {-2: "ok", -1: "ok", 9: "wrong"}
    assert "in 1 element, from index 9, by more than" in latest(db, "ODD")[9].detail


@triton.jit
def total(x, out, n, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, 1024, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums += tl.load(x + at, at < n, 0.0)
    tl.store(out, tl.sum(sums))


@pytest.mark.filterwarnings("error:.*(majority|on record)")
def test_a_sum_that_cancels_to_its_rounding_errors_is_no_fault(device, db):
    x = data(device) - data(device).mean()
    tuned(total, "BLOCK", [16, 128, 1024])[(1,)](x, torch.ones(1, device=device), N)
    assert set(statuses(db, "BLOCK").values()) == {"ok"}
    assert winner(db).check == "majority"


def test_a_vote_on_nothing_but_zeros_vouches_for_nothing(device, db):
    x = torch.zeros(N, dtype=torch.int32, device=device)
    tuned(copy, "SHORT", [-1, 0])[(1,)](x, x.clone(), N, ADD=False)
    assert (winner(db).check, winner(db).detail) == ("unchecked", "every launch wrote only zeros or NaNs")


@triton.jit
def add_through_table(table, n, STEP: tl.constexpr):
    at = tl.arange(0, 8) + tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(at, tl.load(at) + 1 + (STEP == 2))


def test_a_tensor_behind_a_table_of_addresses_is_voted_on_and_changed_once(device, db):
    out = torch.zeros(8, device=device)
    tuned(add_through_table, "STEP", [0, 1, 2])[(1,)](torch.tensor([out.data_ptr()], device=device), 8)
    assert statuses(db, "STEP") == {0: "ok", 1: "ok", 2: "wrong"}
    assert out.tolist() == [1] * 8
