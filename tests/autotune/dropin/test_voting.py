import pytest
import torch
import triton
import triton.language as tl

import tiletune
from support.dropin import latest, statuses, winner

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


def tuned(kernel, knob, values, **options):
    """The last value is made out to be the fastest, so that only the vote can keep it from winning."""
    times = {}
    configs = [triton.Config({knob: v}, pre_hook=lambda args: times.update(ms=args[knob])) for v in values]

    def do_bench(call, quantiles):
        call()
        return [len(values) - values.index(times["ms"])] * 3

    return tiletune.triton_autotune(configs, ["n"], do_bench=do_bench, **options)(kernel)


def data(device, dtype=torch.float32):
    return torch.randn(N, generator=torch.Generator().manual_seed(0)).to(device, dtype)


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_fastest_does_not_win_if_it_differs_from_the_majority(fault, device, db, caplog):
    x, out = data(device), torch.zeros(N, device=device)
    tuned(double, "MODE", [-1, 0, fault])[(4,)](x, out, N)
    assert statuses(db, "MODE") == {-1: "ok", 0: "ok", fault: "wrong"}
    assert (winner(db).config["MODE"], winner(db).check) == (0, "majority")
    assert latest(db, "MODE")[fault].detail.startswith("x differs" if fault == 4 else "out differs")
    assert f"MODE={fault}" in caplog.text
    assert torch.equal(x, data(device))
    assert torch.equal(out, 2 * x)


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


def test_an_activation_applied_to_each_slice_is_wrong(device, db):
    tuned(relu_of_sum, "SPLIT", [0, 1, 2])[(1,)](data(device), torch.zeros(500, device=device), 500)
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
