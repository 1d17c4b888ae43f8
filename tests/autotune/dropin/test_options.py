"""What runs under Triton's own tuner runs alike, and what trips it up is done sensibly or explained."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import tiletune
from support.dropin import screened, statuses, winner

N = 100


@triton.jit
def add_into(x, out, spare, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + at, tl.load(x + at, at < n), at < n)


def tuned(key=("n",), autotune=tiletune.triton_autotune, **options):
    return autotune([triton.Config({"BLOCK": block}) for block in (32, 64, 128)], key, **options)(add_into)


def launch(kernel, device, n=N, grid=lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)):
    """The values in an output of ones after twos are added."""
    out = torch.ones(n, device=device)
    kernel[grid](2 * out, out, None, n)
    return set(out.tolist())


def test_a_pruner_may_yield_to_a_model(device, db):
    pruning = {
        "early_config_prune": lambda configs, args, **_: (config for config in configs),
        "perf_model": lambda BLOCK, **_: BLOCK,
        "top_k": 2,
    }
    assert launch(tuned(prune_configs_by=pruning), device) == {3}
    assert set(statuses(db, "BLOCK")) == {32, 64}


def test_reset_to_zero_acts_as_this_tritons_does_when_pruning_leaves_one(device):
    def results(autotune):
        kernel = tuned(
            autotune=autotune,
            reset_to_zero=["out"],
            prune_configs_by={"early_config_prune": lambda configs, args, **_: configs[:1]},
            do_bench=lambda call, quantiles: call() or [1.0] * 3,
        )
        return [launch(kernel, device) for _ in range(2)]

    assert results(tiletune.triton_autotune) == results(triton.autotune)


def test_nargs_can_be_read_during_every_launch_and_is_let_go(device):
    kernel = tuned()
    for _ in range(2):
        assert launch(kernel, device, grid=lambda meta: (triton.cdiv(kernel.nargs["n"], meta["BLOCK"]),)) == {
            3
        }
        assert kernel.nargs is None


@triton.jit
def conjugate(z, n, FLIP: tl.constexpr):
    at = z + 2 * tl.arange(0, 8) + 1
    tl.store(at, tl.load(at) * (1 if FLIP == 0 else -1))


def test_a_complex_tensor_is_voted_on_and_changed_once(device, db):
    """Triton has no complex type, so such a tensor reaches a kernel through a heuristic."""
    z = torch.randn(8, dtype=torch.complex64, device=device)
    expected = z.conj().resolve_conj()
    kernel = triton.heuristics({"z": lambda args: torch.view_as_real(args["z"])})(conjugate)
    configs = [triton.Config({"FLIP": flip}) for flip in (0, 1, 2)]
    with pytest.warns(RuntimeWarning, match="FLIP=0"):
        tiletune.triton_autotune(configs, ["n"])(kernel)[(1,)](z=z, n=8)
    assert torch.equal(z, expected)
    assert winner(db).check == "majority"


def test_a_key_that_is_no_argument_is_named(device):
    with pytest.warns(RuntimeWarning, match="the key of add_into names an unknown argument 'N'"):
        assert launch(tuned(["N"]), device) == {3}


def test_a_key_may_be_one_bare_name_or_none(device, db):
    for key, sizes in [("spare", (N, N + 1)), (None, (N, N + 1)), ("n", (N, N + 1))]:
        kernel = tuned(key)
        assert [launch(kernel, device, n) for n in sizes] == [{3}, {3}]
        assert len(kernel.cache) == (2 if key == "n" else 1)


def test_a_tensor_in_the_key_counts_by_its_sizes(device, db):
    kernel = tuned(["x"])
    for n in (N, N, N + 1):
        launch(kernel, device, n)
    assert (len(kernel.cache), screened(db)) == (2, 6)


@pytest.mark.parametrize(("option", "expected"), [("restore_value", 3), ("reset_to_zero", 2)])
@pytest.mark.parametrize("names", [["out", "spare"], "out"], ids=["one is None", "a bare name"])
def test_what_is_restored_or_zeroed_may_be_none_or_named_bare(option, expected, names, device):
    assert launch(tuned(**{option: names}), device) == {expected}


@pytest.mark.parametrize("option", ["restore_value", "reset_to_zero"])
@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("output", "names an unknown argument 'output'"),
        (torch.ones(2), "holds a Tensor, where an argument's"),
    ],
)
def test_what_cannot_be_restored_or_zeroed_is_explained(option, name, complaint, device):
    with pytest.raises(tiletune.InputError, match=f"the {option} of add_into {complaint}"):
        launch(tuned(**{option: [name]}), device)


@pytest.mark.parametrize(("top_k", "kept"), [(0.1, 1), (0.7, 2), (2.0, 2), (np.int64(2), 2), (None, 3)])
def test_top_k_keeps_at_least_one(top_k, kept, device, db):
    kernel = tuned(prune_configs_by={"perf_model": lambda BLOCK, **_: BLOCK, "top_k": top_k})
    assert launch(kernel, device) == {3}
    assert (screened(db) if db.exists() else 1) == kept


@pytest.mark.parametrize("top_k", [0, 1.5, "2"])
def test_a_top_k_that_means_nothing_is_explained(top_k, device):
    with pytest.raises(tiletune.InputError, match="the top_k of add_into is"):
        launch(tuned(prune_configs_by={"perf_model": lambda BLOCK, **_: BLOCK, "top_k": top_k}), device)
