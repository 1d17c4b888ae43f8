"""A SQLite file is replaced while its log holds trials."""

import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import pytest

from support.served import SCALE
from support.winners import crown
from tiletune.autotune.store.connections import stamp_of
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import StoreError


def rename(source, target):
    shutil.copy(source, target.with_name("arriving")).replace(target)


def copy_over(source, target):
    subprocess.run(["cp", source, target], check=True)


def fill(store, sizes):
    for n in sizes:
        crown(store, SCALE, {"n": n}, {"block": 1})


def contents(path):
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return list(connection.iterdump())


def sizes_in(path):
    with Store.open(path, read_only=True) as store:
        return sorted(each.shape["n"] for each in store.evidence())


@contextmanager
def keeping_the_log(store):
    """A reader keeps whatever is written meanwhile from being folded into the file."""
    with store._database.reading() as connection:
        connection.exec_driver_sql("SELECT * FROM counter").all()
        yield


@pytest.fixture
def path(tmp_path):
    with Store.open(tmp_path / "results.db") as store:
        fill(store, [1])
    return tmp_path / "results.db"


@pytest.fixture
def other(path):
    with Store.open(shutil.copy(path, path.with_name("other.db"))) as store:
        fill(store, range(100, 120))
    return path.with_name("other.db")


@pytest.mark.parametrize("put", [rename, copy_over])
@pytest.mark.parametrize("is_read_first", [False, True])
def test_a_run_stops_and_leaves_the_new_file_as_it_was(path, other, put, is_read_first):
    stopped = pytest.raises(StoreError, match=r"replaced during run 1|took its place")
    with Store.open(path) as store, stopped, store.own_run("tune", {}):
        with keeping_the_log(store):
            fill(store, range(2, 6))
        put(other, path)
        if is_read_first:
            assert sizes_in(path) == sizes_in(other)
        fill(store, [6])
    assert contents(path) == contents(other)


@pytest.mark.parametrize("put", [rename, copy_over])
def test_a_transaction_that_is_under_way_fails(path, other, put):
    refused = pytest.raises(StoreError, match="took its place")
    with Store.open(path) as store, refused, store._database.writing() as connection:
        connection.exec_driver_sql("DELETE FROM winners")
        put(other, path)
    assert contents(path) == contents(other)


def test_the_file_that_was_moved_away_gets_its_trials_though_its_exact_copy_takes_the_name(path):
    copy = shutil.copy(path, path.with_name("copy.db"))
    with Store.open(path) as store:
        with keeping_the_log(store):
            fill(store, [2, 3])
        path.rename(path.with_name("earlier.db"))
        copy.rename(path)
        with Store.open(path) as newcomer:
            fill(newcomer, [4])
    assert (sizes_in(path.with_name("earlier.db")), sizes_in(path)) == ([1, 2, 3], [1, 4])


def test_a_workers_run_stops_too_and_the_worker_goes_on(path, other):
    with Store.open(path) as store:
        store.queue.submit({"kind": "validate", "kernel": None, "shapes": []}, None, 1)
        with store.queue.carrying_out(*store.queue.queued()):
            fill(store, [2])
            rename(other, path)
            with pytest.raises(StoreError, match="replaced during run 1"):
                fill(store, [3])
        fill(store, [4])
    assert sizes_in(path) == sorted([4, *sizes_in(other)])


@pytest.mark.parametrize("read_only", [False, True])
def test_the_log_of_a_killed_writer_is_applied_to_its_own_file_alone(path, other, read_only):
    killed = path.with_name("killed")
    killed.mkdir()
    with Store.open(path) as store, keeping_the_log(store):
        fill(store, [2, 3])
        subprocess.run(["cp", path, f"{path}-wal", killed], check=True)
    restored = shutil.copytree(killed, path.with_name("restored")) / path.name
    rename(other, restored)
    Store.open(restored, read_only=read_only).close()
    assert contents(restored) == contents(other)
    (kept,) = restored.parent.glob("results.db-wal.*.bak")
    assert stamp_of(kept).size == stamp_of(killed / "results.db-wal").size
    assert sizes_in(killed / path.name) == [1, 2, 3]
