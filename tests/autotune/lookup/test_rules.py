"""What a call runs, given what is on record."""

import warnings
from unittest import mock

import pytest
import torch

import tiletune
from support.made_up_workers import TARGET, MadeUpWorkers, knobs_kernel
from tiletune.autotune.lookup import memo, resolver
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.session import ShapeRequest
from tiletune.autotune.sweep.tune import Options, tune
from tiletune.autotune.values.records import Status

SPACE = {"block": [1, 2, 3]}


@pytest.fixture
def tuned(tmp_path):
    """Tunes a shape. `outcomes` gives each block's latency or failure."""
    with Store.open(tmp_path / "results.db") as store:

        def run(kernel, n, outcomes):
            workers = MadeUpWorkers(kernel, lambda version, n, config: outcomes[config["block"] - 1])
            request = ShapeRequest(workers.load(TARGET), kernel.schema.parse({"n": n}))
            tune(store, workers, [request], Options(strategy="exhaustive"), None)
            tiletune.preload(store.url)

        with mock.patch.object(resolver, "_resolver", resolver.Resolver()):
            yield run
    memo.forget_all()


def runs(kernel, n, **options):
    chosen = tiletune.explain(kernel, torch.ones(n), **options)
    return chosen.config["block"], chosen.source


@pytest.mark.parametrize("status", [Status.WRONG, Status.CRASHED])
def test_a_call_raises_with_the_reason_where_nothing_passed(tuned, status):
    kernel = knobs_kernel("v1", SPACE)
    tuned(kernel, 100, [status] * 3)
    with pytest.raises(tiletune.TiletuneError, match=f"{status}: as the test decided"):
        kernel(torch.ones(100))
    assert runs(kernel, 100, config={"block": 1}) == (1, "config")
    assert runs(kernel, 101) == (1, "default")
    assert runs(knobs_kernel("mended", SPACE), 100) == (1, "default")


@pytest.mark.parametrize("status", [Status.UNFIT, Status.TIMEOUT])
def test_what_may_be_the_tuning_machines_fault_stops_no_program(tuned, status):
    kernel = knobs_kernel("v1", SPACE)
    tuned(kernel, 100, [status] * 3)
    assert runs(kernel, 100) == (1, "default")


def test_knobs_that_a_caller_leaves_out_are_not_filled_into_a_failure(tuned):
    kernel = knobs_kernel("v1", SPACE | {"stages": [1]})
    tuned(kernel, 100, [Status.WRONG, 5.0, 9.0])
    assert runs(kernel, 100, config={"stages": 1}) == (2, "fallback")


@pytest.mark.parametrize(("nearest", "expected"), [(None, (1, "default")), (["n"], (3, "nearest"))])
def test_a_neighbours_winner_needs_the_authors_word(tuned, nearest, expected):
    kernel = knobs_kernel("v1", SPACE, nearest)
    tuned(kernel, 100, [9.0, 8.0, 5.0])
    assert runs(kernel, 120) == expected


def test_what_was_wrong_on_any_shape_is_lent_to_none(tuned):
    kernel = knobs_kernel("v1", SPACE, ["n"])
    tuned(kernel, 100, [9.0, 8.0, 5.0])
    tuned(kernel, 100_000, [9.0, 8.0, Status.WRONG])
    assert [runs(kernel, n) for n in (100, 120)] == [(3, "exact"), (1, "default")]


def test_another_versions_winner_is_not_run_unchecked_and_one_warning_says_so(tuned):
    for n in (100, 200):
        tuned(knobs_kernel("v1", SPACE), n, [9.0, 8.0, 5.0])
    edited = knobs_kernel("v2", SPACE)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert [runs(edited, n) for n in (100, 200)] == [(1, "default")] * 2
    assert ["tiletune validate" in str(warning.message) for warning in seen] == [True]
    assert runs(knobs_kernel("v2", SPACE, ["n"]), 100) == (3, "exact")


def test_an_upgrade_from_0_1_does_not_run_a_default_that_was_wrong(tuned):
    for n, outcomes in {100: [Status.WRONG, 8.0, 5.0], 200: [9.0, 8.0, 5.0], 300: [Status.WRONG] * 3}.items():
        tuned(knobs_kernel("0123456789abcdef0123", SPACE), n, outcomes)
    upgraded = knobs_kernel("0123456789abcdef", SPACE)
    with pytest.warns(RuntimeWarning, match="tiletune validate"):
        assert [runs(upgraded, n) for n in (100, 200)] == [(3, "fallback"), (1, "default")]
    with pytest.raises(tiletune.TiletuneError, match="wrong: as the test decided"):
        runs(upgraded, 300)
    tuned(upgraded, 300, [5.0, 8.0, 9.0])
    assert runs(upgraded, 300) == (1, "exact")


def test_a_namesakes_winner_from_outside_the_space_is_not_run(tuned):
    tuned(knobs_kernel("theirs", SPACE, ["n"]), 100, [9.0, 8.0, 5.0])
    assert runs(knobs_kernel("ours", {"block": [1, 2]}, ["n"]), 100) == (1, "default")


def test_an_older_winner_is_not_completed_into_a_stored_failure(tuned):
    tuned(knobs_kernel("v1", SPACE, ["n"]), 100, [9.0, 8.0, 5.0])
    grown = knobs_kernel("v2", SPACE | {"stages": [1]}, ["n"])
    tuned(grown, 100, [Status.UNFIT, Status.UNFIT, Status.WRONG])
    assert runs(grown, 100) == (1, "default")


def test_a_broken_branch_takes_nothing_from_unchanged_code(tuned):
    kernel = knobs_kernel("main", SPACE)
    tuned(kernel, 100, [9.0, 8.0, 5.0])
    tuned(knobs_kernel("branch", SPACE), 100, [Status.WRONG] * 3)
    assert runs(kernel, 100) == (3, "exact")


def keyless():
    declare = tiletune.tunable(
        name="knobs", space=SPACE, inputs=lambda device, n: (torch.ones(8, 8),), reference=lambda x: x
    )
    return declare(lambda x, block: block)


def test_a_call_with_no_key_matches_on_strides_too(tuned):
    kernel = keyless()
    tuned(kernel, 1, [9.0, 8.0, 5.0])
    layouts = torch.ones(8, 8), torch.ones(8, 8).T, torch.ones(8, 16)[:, :8], torch.ones(65)[1:].view(8, 8)
    assert [kernel(x) for x in layouts] == [3, 1, 1, 1]


def test_shapes_that_look_alike_share_only_what_passed_on_both(tuned):
    kernel = keyless()
    tuned(kernel, 1, [Status.WRONG, 8.0, 5.0])
    tuned(kernel, 2, [5.0, 8.0, Status.WRONG])
    assert kernel(torch.ones(8, 8)) == 2
