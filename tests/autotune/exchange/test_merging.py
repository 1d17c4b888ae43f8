"""Importing: the later measurement has the last word, whichever side it comes from."""

from dataclasses import replace

import pytest

from support.made_up import GPU, NEW, OLD, SCHEMA, config, failed, passed, study, winning_block
from tiletune.autotune.values.records import Timing
from tiletune.autotune.values.stored import Merged
from tiletune.autotune.values.verdicts import tuned_figure


@pytest.mark.parametrize(("everything", "trials"), [(False, 7), (True, 9)])
def test_an_import_brings_all_that_was_exported_and_a_second_changes_nothing(
    tuned, store, everything, trials
):
    snapshot = tuned.snapshot(everything=everything)
    assert store.merge(snapshot) == Merged(trials, 3)
    revision = store.revision()
    assert store.merge(snapshot) == tuned.merge(snapshot) == Merged(0, 0)
    assert store.revision() == revision
    assert store.snapshot(everything=True) == snapshot
    assert store.evidence() == tuned.evidence()
    assert store.search_finished(study(), "search") == everything


def test_an_import_that_brings_only_a_baseline_is_seen_by_readers(tuned, store):
    store.merge(tuned.snapshot())
    seen = store.revision()
    tuned.record_baselines(study(), {"torch": Timing(30.0)})
    assert store.merge(tuned.snapshot()) == Merged(0, 0)
    assert store.baselines(study())["torch"].latency_us == 30.0
    assert [evidence.shape for evidence in store.evidence(since=seen)] == [study().shape]


@pytest.mark.parametrize("validated_in", [study(), study(environment=NEW)], ids=["same", "upgraded"])
@pytest.mark.parametrize(("first", "tuned_us"), [("final", 10.0), ("validation", 9.0)])
def test_a_slower_winner_is_still_held_against_its_tuned_latency(
    source, store, validated_in, first, tuned_us
):
    for latency_us, phase in [(8.0, "screen"), (9.0, first), (10.0, first), (11.0, "validation")]:
        store.record(study(), [passed(64, latency_us, phase)])
    store.record(validated_in, [passed(64, 13.0, "validation")])
    source.merge(store.snapshot())
    history = source.history("scale", study().shape, GPU)
    winner = source.winner(validated_in)
    assert (winner.trial.latency_us, tuned_figure(winner, history).latency_us) == (13.0, tuned_us)
    assert len(history) == (2 if validated_in == study() else 3)


def test_a_newer_winner_displaces_an_older_and_never_the_reverse(source, store):
    store.record(study(1), [passed(64, 5.0)])
    source.record(study(1), [passed(128, 9.0)])
    source.record(study(2), [passed(128, 5.0)])
    store.record(study(2), [passed(64, 9.0)])
    assert store.merge(source.snapshot()) == Merged(2, 1)
    assert [winning_block(store, study(n)) for n in (1, 2)] == [128, 64]


@pytest.mark.parametrize(("where", "status"), [(study(environment=NEW), "wrong"), (study(), "crashed")])
def test_an_older_winner_that_has_failed_here_is_not_revived(source, store, where, status):
    source.record(study(), [passed(64)])
    store.record(where, [failed(64, status)])
    assert store.merge(source.snapshot()) == Merged(1, 0)
    assert store.winner(study()) is None


def test_importing_again_does_not_promote_a_winner_that_was_displaced(source, store):
    source.record(study(), [passed(64)])
    store.merge(source.snapshot())
    store.record(study(), [passed(128)])
    store.record(study(), [failed(128, "wrong")])
    store.merge(source.snapshot())
    assert store.winner(study()) is None


def test_a_withdrawal_travels_and_a_later_pass_lifts_it(source, store):
    store.record(study(), [passed(64)])
    source.record(study(environment=NEW), [failed(64, "crashed", "validation")])
    seen = store.revision()
    store.merge(source.snapshot())
    [evidence] = store.evidence(since=seen)
    assert (evidence.winners, [each.trial.config for each in evidence.failures]) == ((), [config(64)])

    source.record(study(environment=NEW), [passed(64, phase="validation")])
    store.merge(source.snapshot())
    [evidence] = store.evidence()
    assert ([each.study for each in evidence.winners], evidence.failures) == (
        [study(environment=NEW), study()],
        (),
    )


def test_an_older_withdrawal_does_not_bar_what_has_passed_since(source, store):
    source.record(study(), [failed(64, "wrong")])
    store.record(study(), [passed(64)])
    store.merge(source.snapshot())
    [evidence] = store.evidence()
    assert (len(evidence.winners), evidence.failures) == (1, ())


@pytest.mark.parametrize("theirs_is_later", [False, True])
def test_the_side_with_the_last_trial_says_what_is_current_but_not_where_the_kernel_is(
    source, store, theirs_is_later
):
    sides = [(store, "ours", OLD, SCHEMA), (source, "theirs", NEW, replace(SCHEMA, target="theirs.py:f"))]
    sides = sides if theirs_is_later else sides[::-1]
    for side, version, environment, schema in sides:
        side.save_kernel(schema, version)
        side.note_device(GPU, environment)
        side.record(study(version=version, environment=environment), [passed(64)])
    store.merge(source.snapshot())
    _, version, environment, _ = sides[-1]
    kernel = store.kernels()["scale"]
    assert (kernel.schema, kernel.version, kernel.versions.keys()) == (SCHEMA, version, {"ours", "theirs"})
    assert store.devices()[0].environment == environment
