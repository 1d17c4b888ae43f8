"""A run's page says what was asked, what was kept and what was left, however the run ended."""

import re

import pytest

from support.results import BEST, MATMUL, SECOND, begin, tune, validate
from support.winners import H100
from tiletune.autotune.runs.request import RunRequest
from tiletune.autotune.values.records import Phase, Status, Trial, Validation, Verdict
from tiletune.autotune.values.runs import Progress, RunState

SHAPES = tuple(MATMUL.parse({"m": m}) for m in (10, 20, 30))


def submit(store, kind, **asked):
    return store.queue.submit(RunRequest(kind, "matmul", **asked).to_json(), None, 100)


def cancel(store, claim):
    store.queue.cancel(claim.run)
    store.queue.release(claim, Progress(), [])


def test_a_queued_run_lists_what_it_was_asked(store, read):
    tune(store, 10)
    run = submit(store, "validate", shapes=SHAPES, device=H100.name)
    assert f"3 shapes of matmul on {H100.name}" in read(f"/runs/{run}")
    store.queue.cancel(run)
    page = read(f"/runs/{run}")
    assert "Cancelled before it began. It stored nothing." in page
    assert re.findall(r"not checked m=(\d+)", page) == ["10", "20", "30"]
    assert "Every winner of matmul" in read(f"/runs/{submit(store, 'validate')}")


def test_a_cancelled_validation_shows_what_it_withdrew_and_what_it_left(store, read):
    winners = [store.winner(tune(store, m)) for m in (10, 20, 30)]
    claim = store.queue.claim(submit(store, "validate"))
    store.plan_validation(claim.run, winners)
    store.record_validation(Validation(winners[1], Verdict.BROKEN, "a wrong row"), claim.run)
    assert "No successor was found yet" in read(f"/runs/{claim.run}")
    cancel(store, claim)
    page = read(f"/runs/{claim.run}")
    assert f"broken layer 20 m=20 matmul {H100.name}" in page
    assert f"a wrong row Withdrew {BEST} No successor was found before the run ended" in page
    assert re.findall(r"not checked layer (\d+)", page) == ["10", "30"]
    assert "1 broken 2 not checked" in read("/runs")


@pytest.mark.parametrize("queued", [True, False])
def test_a_cancelled_tuning_shows_what_it_kept(store, read, queued):
    entries = [{"kernel": "matmul", "shape": shape} for shape in SHAPES]
    claim = store.queue.claim(submit(store, "tune", shapes=SHAPES)) if queued else None
    run = claim.run if queued else store.begin_run("tune", {"suite": "mine", "entries": entries})
    trials = [Trial(BEST, Status.OK, latency_us=5.0), Trial(SECOND, Status.UNFIT)]
    store.record(begin(store, MATMUL, {"m": 10}), [Trial(BEST, Status.OK, Phase.FINAL, 4.0)], run)
    store.record(tune(store, 20), trials, run)  # its winner is an earlier run's
    cancel(store, claim) if queued else store.end_run(run, "cancelled")
    page = read(f"/runs/{run}")
    assert re.search(r"unfinished layer 20 .* trials kept: 2, of which 1 failed ok m=10 .* 4.00 µs", page)
    assert f"Winner {BEST} not measured m=30" in page


@pytest.mark.parametrize(
    ("kind", "results", "badge"),
    [
        ("validate", [{"verdict": "same"}, {"verdict": "faster"}], ("done", "done")),
        ("validate", [{"verdict": "same"}, *[{"verdict": "broken"}] * 6], ("broken", "done, 6 broken")),
        ("validate", [{"verdict": "skipped"}] * 2, ("skipped", "done, 2 skipped")),
        ("validate", [], ("waiting", "nothing to do")),
        ("tune", [{"best": None, "failed": 9}], ("failed", "done, 1 failed")),
        ("bench", [{"winner": {"latency_us": None}, "withdrawn": True}], ("broken", "done, 1 broken")),
    ],
)
def test_a_run_is_green_only_if_all_went_well(store, get, kind, results, badge):
    run = store.begin_run(kind, {})
    store.end_run(run, RunState.DONE, results)
    for path in ("/runs", f"/runs/{run}"):
        assert re.search(r'badge is-(\w+)">([^<]+)', get(path).text).groups() == badge


def test_a_finished_validation_names_what_broke_and_its_replacement(store, read):
    study, run = tune(store, 10), store.begin_run("validate", {})
    result = {"kernel": "matmul", "device": H100.name, "shape": study.shape, "verdict": "broken"}
    store.end_run(run, "done", [result | {"config": BEST, "replacement": SECOND}])
    assert f"Withdrew {BEST} Replaced by {SECOND}" in read(f"/runs/{run}")


def test_the_overview_tells_of_a_last_run_that_failed(store, read):
    store.end_run(store.begin_run("tune", {}), "failed", error="cannot import my.py")
    assert "failed. cannot import my.py" in read("/")


@pytest.mark.parametrize(("verdict", "successor"), [("same", None), ("slower", None), ("broken", SECOND)])
def test_the_overview_tells_of_a_kernel_that_no_longer_imports_whatever_its_state(
    store, read, verdict, successor
):
    study = validate(store, tune(store, 10), verdict, replacement=successor)
    store.record_validation(Validation(store.winner(study), Verdict.SKIPPED, "no module named lost"), None)
    assert "no module named lost" in read("/")
    validate(store, study, "slower")
    assert "could not be validated" not in read("/")
