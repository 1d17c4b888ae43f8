"""What each release wrote must open whole in every later one.

tests/fixtures has a folder for each release: a database made by its `tune` and `validate` in the
interpreter, and its `export --all` of that. Add a folder at a release, and never change an old one.
"""

import json
import shutil

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from support.cli import ROOT, tiletune_json
from tiletune.autotune.exchange.document import read_file
from tiletune.autotune.store import tables
from tiletune.autotune.store.store import Store
from tiletune.migrations import VERSION_TABLE


@pytest.fixture(params=sorted(ROOT.glob("tests/fixtures/*/results.db")), ids=lambda db: db.parent.name)
def release(request, tmp_path):
    return shutil.copytree(request.param.parent, tmp_path / "release")


def test_the_database_opens_with_all_that_was_exported_from_it(release):
    with Store.open(release / "results.db") as store:
        assert store.snapshot(everything=True) == read_file(release / "export.json")
        with store.reading() as connection:
            context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
            assert compare_metadata(context, tables.metadata) == []
            assert set(connection.scalars(sa.select(tables.runs.c.kind))) == {"tune", "validate"}
            assert set(connection.scalars(sa.select(tables.validations.c.verdict))) == {"same"}


def test_the_export_is_imported_whole(release, store):
    studies = json.loads((release / "export.json").read_text())["studies"]
    store.merge(read_file(release / "export.json"))
    stored = {item.trial.uid: (item.trial.config, item.trial.latency_us) for item in store.trials().items}
    assert stored == {t["uid"]: (t["config"], t["latency_us"]) for each in studies for t in each["trials"]}
    winners = {winner.trial.uid for standing in store.standings().items for winner in standing.winners}
    assert winners == {each["winner"] for each in studies}


@pytest.mark.parametrize("name", ["results.db", "export.json"])
def test_both_answer_a_look_up_as_they_are(release, name):
    answer = tiletune_json("best", "scale", "n=384", "--device", "interpreter", "--db", release / name)
    assert (answer["config"], answer["match"]) == ({"block": 128}, "exact")
