"""A backup is the whole database, and takes the place of nothing that would be missed."""

import shutil

from support.cli import ROOT, tiletune, tiletune_json
from support.databases import database_url, store  # noqa: F401
from support.made_up import passed, study
from support.results import one_in_each_state
from tiletune.autotune.store.store import Store


def everything(opened):
    states = [group.summary for group in opened.stats.summaries().groups()]
    return opened.snapshot(everything=True), opened.kernels(), opened.queue.get(1), states


def test_it_holds_all_that_is_committed_while_a_writer_is_at_work(store, tmp_path):  # noqa: F811
    one_in_each_state(store)
    store.end_run(store.begin_run("tune", {"kernel": "matmul"}), "done", [{"m": 10}])
    with store._database.writing() as connection:
        connection.exec_driver_sql("UPDATE kernels SET version = 'uncommitted'")
        said = tiletune_json("backup", tmp_path / "copy.db", "--db", store.url)
        connection.rollback()
    assert said["trials"] == store.count_trials(None, None)
    assert [file.name for file in tmp_path.iterdir() if "results" not in file.name] == ["copy.db"]
    with Store.open(tmp_path / "copy.db") as copy:
        assert everything(copy) == everything(store)
        copy.record(study(), [passed(64)])


def test_it_replaces_an_earlier_backup_only_where_no_trial_is_lost(tmp_path):
    db, copy = shutil.copy(ROOT / "tests/fixtures/0.1.0/results.db", tmp_path), tmp_path / "copy.db"
    for _ in range(2):
        tiletune("backup", copy, "--db", db)
    with Store.open(copy) as opened:
        opened.record(study(), [passed(64)])
    assert "holds 1 trial that this database lacks" in tiletune("backup", copy, "--db", db, status=2).stderr
    tiletune("backup", copy, "--db", db, "--force")
    assert "the database in use" in tiletune("backup", db, "--db", db, "--force", status=2).stderr
    assert "nothing was written" in tiletune("backup", copy, "--db", tmp_path / "slip.db", status=1).stderr
    assert (tmp_path / "results.db").read_bytes() == (ROOT / "tests/fixtures/0.1.0/results.db").read_bytes()
