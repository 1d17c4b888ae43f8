"""What is stored comes back as it was, on both kinds of database."""

import math
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy as sa

from support.made_up import GPU, NEW, OLD, OTHER_GPU, SCHEMA, failed, passed, study
from tiletune.autotune.store import tables
from tiletune.autotune.values.errors import StoreError
from tiletune.autotune.values.records import Limits, Timing, Validation, Verdict, Workload
from tiletune.autotune.values.stored import StoredDevice, StoredKernel


def rows(store, table):
    with store._database.reading() as connection:
        return connection.execute(sa.select(table)).all()


def test_a_trial_comes_back_with_every_figure(store):
    at = datetime(2026, 3, 1, 12, 30, 15, 123456, timezone(timedelta(hours=5)))
    trial = passed(64, 9.123456789, yardstick_us=4.1, clock_mhz=1980, throttle="power", timeout_s=30.0)
    trial = replace(trial, measured_at=at, check="majority")
    store.record(study(), [trial])
    assert store.study_trials(study()) == [trial]


def test_a_trial_stored_again_is_skipped_and_counted_once(store):
    first, second = passed(64), failed(128, "unfit")
    store.record(study(), [first])
    store.record(study(), [first, second, second])
    assert store.study_trials(study()) == [first, second]
    [row] = rows(store, tables.studies)
    assert (row.ok, row.unfit, row.wrong, row.last_trial_at) == (1, 1, 0, second.measured_at)


def test_a_failure_is_kept_whatever_its_reason_holds(store):
    store.record(study(), [replace(failed(64, "wrong", detail="a\0b \udcff '; --"), error=math.inf)])
    [trial] = store.study_trials(study())
    assert (trial.detail, trial.error) == ("a\ufffdb \\udcff '; --", None)


def test_a_shape_keeps_its_order_of_fields_and_may_be_long(store):
    long = study(ms=tuple(range(16_384)))
    store.record(long, [passed(64)])
    assert list(store.winner(long).study.shape.items()) == list(long.shape.items())


def test_studies_that_differ_in_any_way_share_no_trials(store):
    store.record(study(), [passed(64)])
    others = [
        study(2),
        study(kernel="k"),
        study(version="v2"),
        study(device=OTHER_GPU),
        study(environment=NEW),
    ]
    assert [store.study_trials(other) for other in others] == [[]] * 5


def test_the_latest_kernel_version_and_environment_are_noted(store):
    for version, environment in [("v1", OLD), ("v2", NEW)]:
        store.save_kernel(SCHEMA, version)
        store.note_device(GPU, environment)
    store.record_limits(GPU, Limits(3e12, 7e14, 4.1))
    assert store.kernels() == {"scale": StoredKernel(SCHEMA, "v2", {"v1": SCHEMA})}
    assert store.devices() == [StoredDevice(GPU, NEW, Limits(3e12, 7e14, 4.1))]


def test_limits_of_an_unknown_device_are_not_dropped_silently(store):
    with pytest.raises(StoreError, match="Test GPU"):
        store.record_limits(GPU, Limits(1, 1, 1))


def test_opening_a_study_again_keeps_what_was_known_of_it(store):
    store.open_study(study(), Workload("up", 2e9, 1e6))
    store.record(study(), [passed(64)])
    store.open_study(study(), Workload(call_signature="f32[4]"))
    assert store.winner(study()).workload == Workload("up", 2e9, 1e6, "f32[4]")


def test_a_winner_carries_the_latest_default_and_the_fastest_peer(store):
    store.record_baselines(study(), {"default": Timing(30.0), "loop": Timing(50.0), "grouped": Timing(20.0)})
    store.record(study(), [passed(64)])
    store.record_baselines(study(), {"default": Timing(25.0, 0.02, "events")})
    [row] = rows(store, tables.winners)
    assert (row.latency_us, row.default_us, row.torch_name, row.torch_us) == (10.0, 25.0, "grouped", 20.0)
    assert store.baselines(study())["default"] == Timing(25.0, 0.02, "events")


def test_a_finished_search_is_remembered_by_its_digest(store):
    store.finish_search(study(), "a")
    store.finish_search(study(), "a")
    asked = [(study(), "a"), (study(), "b"), (study(2), "a")]
    assert [store.search_finished(*each) for each in asked] == [True, False, False]


def test_related_studies_are_the_kernels_others_with_a_winner_newest_first(store):
    for each in [study(1), study(2, device=OTHER_GPU), study(3), study(4, kernel="other"), study(5)]:
        store.record(each, [passed(64)])
    store.record(study(6), [passed(64, phase="screen")])
    assert store.related_studies(study(3), 2) == [study(5), study(2, device=OTHER_GPU)]


def test_a_shapes_history_spans_versions_and_environments(store):
    events = [(study(), passed(64)), (study(environment=NEW), failed(64)), (study(version="v2"), passed(128))]
    for each, trial in [*events, (study(device=OTHER_GPU), passed(64))]:
        store.record(each, [trial])
    assert store.history("scale", study().shape, GPU) == events


def test_a_resumed_run_keeps_one_verdict_for_a_study(store):
    store.record(study(), [passed(64)])
    run, seen = store.begin_run("validate", {}), passed(64, 12.0, "validation")
    store.record_validation(Validation(store.winner(study()), Verdict.SKIPPED, "no GPU"), run)
    store.record_validation(Validation(store.winner(study()), Verdict.SLOWER, "", study(), seen, 1.2), run)
    [row] = rows(store, tables.validations)
    assert (row.verdict, row.ratio, row.tuned_us, row.trial_uid) == ("slower", 1.2, 10.0, seen.uid)


def test_a_run_keeps_its_request_and_results(store):
    run = store.begin_run("tune", {"kernel": "scale"})
    store.end_run(run, "done", [{"measured": 3}])
    [row] = rows(store, tables.runs)
    assert (row.id, row.state, row.request, row.results) == (
        run,
        "done",
        {"kernel": "scale"},
        [{"measured": 3}],
    )
    assert row.created_at <= row.finished_at


def test_trials_are_filtered_by_anything_given(store):
    store.record(study(1), [passed(1), failed(2, "wrong")], run=7)
    store.record(study(2), [passed(3)], run=8)
    store.record(study(2, dtype="f32", device=OTHER_GPU), [failed(4, "wrong")])
    store.record(study(1, kernel="other"), [passed(5)])

    def blocks(**filters):
        return [item.trial.config["block"] for item in store.trials(**filters).items]

    assert blocks() == [1, 2, 3, 4, 5]
    assert blocks(kernel="scale", fields={"n": 1}) == [1, 2]
    assert blocks(fields={"n": 2, "dtype": "f32"}) == [4]
    assert blocks(kernel="other", device="Test GPU") == [5]
    assert blocks(kernel="scale", status="wrong", device="Test GPU") == [2]
    assert blocks(run=8) == [3]
    assert blocks(kernel="' OR 1=1 --\0") == blocks(run=10**30) == blocks(after=10**30) == []


@pytest.mark.parametrize("newest_first", [False, True])
def test_pages_cover_every_trial_once(store, newest_first):
    store.record(study(), [passed(block, phase="screen") for block in range(9)])
    pages = [store.trials(limit=3, newest_first=newest_first)]
    while pages[-1].next:
        pages.append(store.trials(limit=3, after=pages[-1].next, newest_first=newest_first))
    assert len(pages) == 3
    blocks = [item.trial.config["block"] for page in pages for item in page.items]
    assert blocks == sorted(range(9), reverse=newest_first)
