from dataclasses import replace

import pytest

from support.results import (
    BEST,
    MATMUL,
    SECOND,
    THIRD,
    UPGRADED,
    begin,
    key,
    one_in_each_state,
    tune,
    validate,
)
from support.winners import A100, H100, TODAY
from tiletune.autotune.store.stats import knobs, summaries
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.records import Phase, Status, Trial, Workload


def effects(store):
    return store.stats.knob_effects(summaries.select(store.stats.summaries().groups()))


def test_a_value_costs_its_best_latency_over_the_shapes_best(store):
    tune(store, 10, second=1.0), tune(store, 20, second=4.0)
    found = {
        k.knob: {v.value: (v.slowdown, v.shapes, v.wins) for v in k.values} for k in effects(store).knobs
    }
    assert found["split_k"] == {1: (pytest.approx(2), 2, 1), 2: (1, 2, 2)}
    assert found["block_m"] == {16: (pytest.approx(3), 2, 0), 32: (1, 2, 2)}
    assert found["block_n"] == {16: (1, 2, 2)}
    assert list(found) == ["block_m", "swap", "split_k", "block_n"]


def test_effects_come_from_the_search_and_not_from_a_later_validation(store):
    study = tune(store, 10)
    store.record(study, [Trial(THIRD, Status.OK, latency_us=40.0) for _ in range(8)])
    before = effects(store)
    validate(store, study, "same", environment=UPGRADED)
    assert effects(store) == before


def costs(store, knob):
    return {v.value: v.slowdown for each in effects(store).knobs if each.knob == knob for v in each.values}


@pytest.mark.parametrize("environment", [TODAY, UPGRADED])
def test_a_withdrawn_configuration_is_not_the_fastest(store, environment):
    validate(store, tune(store, 10), "broken", environment=environment, replacement=SECOND)
    assert costs(store, "split_k") == {1: 1, 2: 2}


def test_a_final_is_not_set_against_screenings(store):
    store.record(tune(store, 10), [Trial(BEST, Status.OK, Phase.FINAL, 5.0)])
    assert costs(store, "split_k") == {1: 1.5, 2: 1}


def test_a_search_that_held_a_knob_says_nothing_of_it(store):
    tune(store, 10)
    held = begin(store, MATMUL, {"m": 20})
    store.record(held, [Trial(SECOND.replace({"block_m": m}), Status.OK, latency_us=m) for m in (16, 32)])
    store.record(held, [Trial(SECOND.replace({"block_m": 16}), Status.OK, Phase.FINAL, 16)])
    assert (effects(store).sampled, costs(store, "split_k")) == (2, {1: 1.5, 2: 1})


def test_an_abandoned_versions_search_is_not_read(store):
    study = tune(store, 10)
    before, edited = effects(store), replace(study, version="v2")
    store.record(edited, [Trial(c, Status.OK, latency_us=1.0) for c in (SECOND, THIRD)])
    store.record(edited, [Trial(BEST, Status.WRONG), Trial(THIRD, Status.OK, Phase.FINAL, 1.0)])
    assert effects(store) == before


@pytest.mark.parametrize("signature", [None, "a kernel with no key exports its passes"])
def test_imported_winners_are_no_search(store, tmp_path, signature):
    with Store.open(tmp_path / "other.db") as other:
        other.open_study(tune(other, 10), Workload(call_signature=signature))
        store.merge(other.snapshot())
        assert (effects(store).shapes, effects(store).sampled, effects(store).knobs) == (1, 0, [])
        store.merge(other.snapshot(everything=True))
        assert effects(store) == effects(other)


def test_effects_read_a_bounded_sample_and_say_so(store, monkeypatch):
    monkeypatch.setattr(knobs, "MAX_TRIALS", 12)
    for m in range(1, 9):
        tune(store, m)
    assert (effects(store).sampled, effects(store).shapes) == (3, 8)


def test_failures_that_differ_only_in_numbers_have_one_cause(store):
    tune(store, 10), tune(store, 30, device=A100)
    study = tune(store, 20)
    store.record(study, [Trial(THIRD, Status.UNFIT, detail="no such instruction")])
    found = store.stats.failures("matmul", H100.name)
    (unfit,) = found.items
    assert (found.trials, unfit.status, unfit.trials) == (11, "unfit", 3)
    assert [cause.trials for cause in unfit.causes] == [2, 1]
    assert unfit.causes[0].example.endswith("000 bytes of shared memory")
    assert unfit.causes[1].shape_key == key(study)
    assert store.stats.failures().items[0].trials == 4
    assert (store.stats.failures("other").trials, store.stats.failures("other").items) == (0, [])


def test_a_history_has_each_environment_the_verdicts_and_what_was_withdrawn(store):
    found = store.stats.history(key(one_in_each_state(store)["broken"]))
    assert [era.environment for era in found.studies] == [TODAY, UPGRADED]
    assert [[r.latency_us for r in era.readings] for era in found.studies] == [[40], [99]]
    (verdict,) = found.verdicts
    assert (verdict.verdict, verdict.replacement, verdict.environment) == ("broken", SECOND, UPGRADED)
    assert found.withdrawn == [BEST]
    assert store.stats.history("absent") is None
