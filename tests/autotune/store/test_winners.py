"""How winners follow from trials, and how a reader follows the winners."""

import pytest

from support.made_up import GPU, NEW, OLD, OTHER_GPU, SCHEMA, config, failed, passed, study, winning_block
from tiletune.autotune.values.records import Workload


def test_the_fastest_finalist_wins_and_a_screened_trial_cannot(store):
    store.record(study(), [passed(64, 1.0, "screen")])
    assert store.winner(study()) is None
    store.record(study(), [passed(64, 12.0), passed(128, 11.0), passed(256, 13.0)])
    assert winning_block(store, study()) == 128


def test_a_later_round_decides_even_if_its_figures_are_slower(store):
    store.record(study(), [passed(64, 10.0)])
    store.record(study(), [passed(64, 14.0), passed(128, 13.0)])
    assert winning_block(store, study()) == 128


def test_storing_an_old_round_again_does_not_bring_its_winner_back(store):
    old = [passed(64)]
    for trials in (old, [passed(128)], old):
        store.record(study(), trials)
    assert winning_block(store, study()) == 128


def test_a_crash_bars_its_configuration_in_every_environment_and_promotes_nothing(store):
    for each in (study(), study(environment=NEW)):
        store.record(each, [passed(64, 1.0), passed(128, 2.0)])
    store.record(study(), [failed(64), failed(256)])
    [evidence] = store.evidence()
    assert evidence.winners == ()
    assert {failure.trial.config for failure in evidence.failures} == {config(64), config(256)}
    assert {each.trial.config for each in evidence.passes} == {config(128)}


@pytest.mark.parametrize(("status", "phase"), [("wrong", "screen"), ("unfit", "validation")])
def test_a_broken_configuration_is_withdrawn_from_its_shape_and_version_until_it_passes(store, status, phase):
    untouched = [study(2), study(device=OTHER_GPU), study(version="v0")]
    for each in (study(), *untouched):
        store.record(each, [passed(64)])
    store.record(study(environment=NEW), [failed(64, status, phase), passed(64, phase="screen")])
    assert [winner.study for winner in store.shape_evidence(study()).withdrawn] == [study()]
    assert [winning_block(store, each) for each in untouched] == [64, 64, 64]

    store.record(study(environment=NEW), [passed(64, phase="validation")])
    assert winning_block(store, study(environment=NEW)) == 64
    assert store.shape_evidence(study()).failures == ()


def test_a_clock_that_runs_behind_cannot_undo_a_failure_or_hide_one(store):
    early, earlier = failed(64, "wrong"), passed(128)
    store.record(study(), [passed(64)])
    store.record(study(), [early])
    assert store.winner(study()) is None
    store.record(study(), [earlier])
    assert winning_block(store, study()) == 128


def test_a_limit_that_was_merely_short_withdraws_nothing(store):
    store.record(study(), [passed(64, timeout_s=60.0)])
    store.record(study(), [failed(64, "timeout", "validation", timeout_s=0.5)])
    assert winning_block(store, study()) == 64
    store.record(study(), [failed(64, "timeout", "validation", timeout_s=60.0)])
    assert store.winner(study()) is None


def test_the_newest_winner_of_a_shape_is_listed_first(store):
    for environment in (OLD, NEW):
        store.record(study(environment=environment), [passed(64)])
    [evidence] = store.evidence("scale")
    assert [winner.study.environment for winner in evidence.winners] == [NEW, OLD]
    assert store.evidence("other") == []


def test_since_gives_only_the_shapes_that_changed_an_emptied_one_included(store):
    for n in (1, 2, 3):
        store.record(study(n), [passed(64)])
    seen = store.revision()
    store.record(study(1), [failed(64)])
    store.open_study(study(2), Workload("named"))
    assert [(each.shape["n"], len(each.winners)) for each in store.evidence(since=seen)] == [(1, 0), (2, 1)]
    assert store.evidence(since=store.revision()) == []


def test_the_revision_rises_only_when_an_answer_may_change(store):
    def rises(change, *args):
        before = store.revision()
        change(*args)
        return store.revision() > before

    assert [rises(store.save_kernel, SCHEMA, version) for version in "aab"] == [True, False, True]
    assert [rises(store.note_device, GPU, each) for each in (OLD, OLD, NEW)] == [True, False, True]
    assert not rises(store.record, study(), [passed(64, phase="screen")])
    assert rises(store.record, study(), [failed(128)])
    assert rises(store.record, study(), [passed(64)])
