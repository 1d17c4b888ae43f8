"""Pruning frees the room of outdated searches, and changes nobody's answer."""

import random

import pytest

from support.cli import tiletune, tiletune_json
from support.made_up import GPU, NEW, OLD, SCHEMA, failed, passed, study
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.records import Workload


def search(store, of, padding=0):
    store.save_kernel(SCHEMA, of.version)
    store.note_device(of.device, of.environment)
    screened = [passed(block, block, "screen") for block in (64, 128, *range(1000, 1000 + padding))]
    store.record(of, [*screened, failed(256, "unfit")])
    store.record(of, [passed(64)])
    store.finish_search(of, "digest")


def phases(store, of):
    return [(trial.phase, trial.status) for trial in store.study_trials(of)]


@pytest.mark.parametrize("later", [{"version": "v2"}, {"environment": NEW}])
def test_a_later_search_outdates_what_passed_the_earlier_screening(store, later):
    for each in (study(1), study(2), study(1, **later)):
        search(store, each)
    store.record(study(2, **later), [passed(64, phase="validation")])
    [found] = store.prunable()
    assert (found.device, found.setup.version, found.shapes, found.trials) == (GPU.name, "v1", 1, 2)
    assert (store.prune(), store.prune(), store.prunable()) == (2, 0, [])
    assert phases(store, study(1)) == [("screen", "unfit"), ("final", "ok")]
    assert len(phases(store, study(2))) == len(phases(store, study(1, **later))) == 4
    assert [store.search_finished(study(n), "digest") for n in (1, 2)] == [False, True]


def test_the_search_of_a_version_that_is_in_use_again_is_kept(store):
    search(store, study())
    search(store, study(version="abandoned"))
    store.save_kernel(SCHEMA, "v1")
    assert store.prunable() == []


def test_no_evidence_changes_whatever_the_history(store):
    rng, deleted = random.Random(0), 0
    for step in range(120):
        of = study(rng.randrange(12), version=rng.choice("abc"), environment=rng.choice((OLD, NEW)))
        if of.shape["n"] < 3:
            store.open_study(of, Workload(call_signature="no key"))
        if rng.random() < 0.2:
            store.record(of, [failed(64, "wrong", "validation")])
        else:
            search(store, of)
        if step % 20 == 19:
            evidence, exported, shown = set(store.evidence()), store.snapshot(), store.prunable()
            count = store.prune()
            assert count == sum(each.trials for each in shown)
            assert (set(store.evidence()), store.snapshot()) == (evidence, exported)
            deleted += count
    assert deleted > 20


def test_the_command_only_shows_until_it_is_told_yes_and_then_the_file_shrinks(tmp_path):
    db = tmp_path / "a.db"
    with Store.open(db) as store:
        search(store, study(), padding=1998)
        search(store, study(version="v2"))
    before = db.read_bytes()
    assert "Would delete 2,000 screening trials" in tiletune("prune", "--db", db).stdout
    assert db.read_bytes() == before
    assert tiletune_json("prune", "--yes", "--db", db)["trials"] == 2000
    assert db.stat().st_size < len(before) / 2
    tiletune("prune", "--yes", "--db", tmp_path / "slip.db", status=1)
    assert not (tmp_path / "slip.db").exists()
