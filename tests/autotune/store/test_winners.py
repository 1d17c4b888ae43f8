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


def test_a_finalist_that_fails_later_in_its_round_does_not_win(store):
    store.record(study(), [passed(64, 1.0), passed(128, 2.0), failed(64, phase="final")])
    assert winning_block(store, study()) == 128


def test_a_crash_removes_only_its_own_studys_winner_and_promotes_nothing(store):
    for each in (study(), study(environment=NEW)):
        store.record(each, [passed(64, 1.0), passed(128, 2.0)])
    store.record(study(), [failed(64), failed(256)])
    [standing] = store.standings().items
    assert [winner.study for winner in standing.winners] == [study(environment=NEW)]
    assert not standing.withdrawn


@pytest.mark.parametrize(("status", "phase"), [("wrong", "screen"), ("unfit", "validation")])
def test_a_broken_configuration_is_withdrawn_from_its_shape_until_it_passes_again(store, status, phase):
    untouched = [study(2), study(device=OTHER_GPU)]
    for each in (study(), study(version="v0"), *untouched):
        store.record(each, [passed(64)])
    store.record(study(environment=NEW), [failed(64, status, phase), passed(64, phase="screen")])
    standing = store.standings().items[-1]
    assert (standing.winners, standing.withdrawn) == ((), {config(64)})
    assert [winning_block(store, each) for each in untouched] == [64, 64]

    store.record(study(environment=NEW), [passed(64, phase="validation")])
    standing = store.standings().items[-1]
    assert ([w.study.environment for w in standing.winners], standing.withdrawn) == ([NEW], set())


def test_a_standing_lists_the_newest_winner_first(store):
    for environment in (OLD, NEW):
        store.record(study(environment=environment), [passed(64)])
    [standing] = store.standings("scale").items
    assert [winner.study.environment for winner in standing.winners] == [NEW, OLD]
    assert store.standings("other").items == []


def test_since_gives_only_what_changed_an_emptied_standing_included(store):
    for n in (1, 2, 3):
        store.record(study(n), [passed(64)])
    seen = store.standings().revision
    store.record(study(1), [failed(64)])
    store.open_study(study(2), Workload("named"))
    changes = store.standings(since=seen)
    assert [(each.shape["n"], len(each.winners)) for each in changes.items] == [(1, 0), (2, 1)]
    assert store.standings(since=changes.revision).items == []


def test_the_revision_rises_only_when_an_answer_may_change(store):
    def rises(change, *args):
        before = store.revision()
        change(*args)
        return store.revision() > before

    assert [rises(store.save_kernel, SCHEMA, version) for version in "aab"] == [True, False, True]
    assert [rises(store.note_device, GPU, each) for each in (OLD, OLD, NEW)] == [True, False, True]
    assert not rises(store.record, study(), [passed(64, phase="screen"), failed(128)])
    assert rises(store.record, study(), [passed(64)])
