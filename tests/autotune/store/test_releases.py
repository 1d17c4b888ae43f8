"""What each release wrote must open whole in every later one.

tests/fixtures has a folder for each release: a database made by its `tune` and `validate` in the
interpreter, and its `export --all` of that. Add a folder at a release, and never change an old one.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from support.cli import ROOT, tiletune_json
from tiletune.autotune.exchange.loading import read_export
from tiletune.autotune.lookup import sources
from tiletune.autotune.lookup.query import Query
from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.store import tables
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.fields import Field
from tiletune.migrations import VERSION_TABLE


@pytest.fixture(params=sorted(ROOT.glob("tests/fixtures/*/results.db")), ids=lambda db: db.parent.name)
def release(request, tmp_path):
    return shutil.copytree(request.param.parent, tmp_path / "release")


def test_the_database_opens_with_all_that_was_exported_from_it(release):
    with Store.open(release / "results.db") as store:
        assert store.snapshot(everything=True) == read_export(release / "export.json")
        with store._database.reading() as connection:
            context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
            assert compare_metadata(context, tables.metadata) == []
            assert set(connection.scalars(sa.select(tables.runs.c.kind))) == {"tune", "validate"}
            assert set(connection.scalars(sa.select(tables.validations.c.verdict))) == {"same"}


def test_the_export_is_imported_whole(release, store):
    studies = json.loads((release / "export.json").read_text())["studies"]
    store.merge(read_export(release / "export.json"))
    stored = {item.trial.uid: (item.trial.config, item.trial.latency_us) for item in store.trials().items}
    assert stored == {t["uid"]: (t["config"], t["latency_us"]) for each in studies for t in each["trials"]}
    winners = {winner.trial.uid for evidence in store.evidence() for winner in evidence.winners}
    assert winners == {each["winner"] for each in studies}


@pytest.mark.parametrize("name", ["results.db", "export.json"])
def test_both_answer_a_look_up_as_they_are(release, name):
    answer = tiletune_json("best", "scale", "n=384", "--device", "interpreter", "--db", release / name)
    assert (answer["config"], answer["match"]) == ({"block": 128}, "exact")


@pytest.mark.parametrize("name", ["results.db", "export.json"])
def test_a_field_that_is_added_with_a_default_hides_no_winner(release, name):
    with Store.open(release / "new.db") as store:
        store.merge(read_export(release / "export.json"))
        old = store.kernels()["scale"]
    lookup = sources.named(release / name).read(5.0)
    study = lookup.evidence("scale")[0].winners[0].study
    grown = replace(old.schema, fields=(*old.schema.fields, Field("format", "str", "plain")))

    def answer(**more):
        shape = grown.parse({**study.shape, **more})
        call = Query(grown, lambda: study.version, study.device.name, study.environment, shape)
        return lookup.find_for_call(call).answer

    assert (answer().match, answer().winner.study) == ("exact", study)
    assert answer(format="fp8") is None


def test_a_winner_that_a_broken_branch_took_away_under_0_1_0_comes_back(tmp_path):
    db = shutil.copy(ROOT / "tests/fixtures/0.1.0/results.db", tmp_path)
    with closing(sqlite3.connect(db)) as old:
        old.executescript("""
            INSERT INTO studies
            VALUES (3, 1, 'branch', 1, NULL, NULL, NULL, NULL, 0, 1, 0, 0, 0, '2026-12-26');
            INSERT INTO trials (id, uid, study_id, kernel, config, status, phase, detail, checked_by,
                throttle, measured_at)
            VALUES (99, 'f', 3, 'scale', '{"block":128}', 'wrong', 'screen', '', 'reference', '',
                '2026-12-26');
            INSERT INTO withdrawals VALUES (99, 1, '{"block":128}');
            DELETE FROM winners WHERE study_id = 1;
        """)
    with Store.open(db) as store:
        lookup = WinnerLookup(store)
    assert lookup.find("scale", {"n": 384}).answer.config == {"block": 128}
    assert "nothing passed" in lookup.find("scale", {"n": 384}, version="branch").absence
    assert lookup.find("scale", {"n": 385}).answer is None  # that release guessed `nearest`
