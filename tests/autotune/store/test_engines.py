"""Databases that are older, or set up otherwise, than most."""

import os
import sqlite3
import subprocess
import sys
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from support.made_up import SCHEMA, failed, passed, study, winning_block
from tiletune.autotune.store import location
from tiletune.autotune.store.location import is_on_network, locate
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import StoreError


def test_an_old_sqlite_is_named_before_anything_is_made_and_may_still_read(tmp_path, monkeypatch):
    with Store.open(tmp_path / "a.db") as store:
        store.record(study(), [passed(64)])
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(StoreError, match=r"has SQLite 3\.34\.1, and tiletune needs 3\.35"):
        Store.open(tmp_path / "b.db")
    assert not (tmp_path / "b.db").exists()
    with Store.open(tmp_path / "a.db", read_only=True) as store:
        assert winning_block(store, study()) == 64
        with pytest.raises(StoreError, match=r"needs 3\.35"), store._database.reading() as connection:
            connection.exec_driver_sql("SELECT syntax of a later release")


def test_closing_puts_the_log_on_the_disk_where_a_reader_keeps_it_from_being_emptied(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    with Store.open(tmp_path / "a.db") as reader, reader._database.reading() as connection:
        connection.exec_driver_sql("SELECT * FROM counter").all()
        with Store.open(tmp_path / "a.db") as store:
            store.record(study(), [passed(64)])
        assert (tmp_path / "a.db-wal").stat().st_ino in synced


@pytest.fixture
def shared(tmp_path, monkeypatch):
    """A folder that the table of mounts says is on NFS, with a local disk mounted inside it."""
    mounts = f"/dev/sda / ext4 rw 0 0\nserver:/ {tmp_path}/my\\040home nfs4 rw 0 0\n"
    (tmp_path / "mounts").write_text(mounts + f"/dev/sdb {tmp_path}/my\\040home/local xfs rw 0 0\n")
    monkeypatch.setattr(location, "_MOUNTS", tmp_path / "mounts")
    (tmp_path / "my home").mkdir()
    return tmp_path / "my home"


def test_a_file_on_the_network_gives_up_its_write_ahead_log(shared, tmp_path):
    places = (shared / "a.db", shared / "local/a.db", tmp_path / "my home 2/a.db")
    assert [is_on_network(place) for place in places] == [True, False, False]
    with Store.open(tmp_path / "a.db") as store:
        store.record(study(1), [passed(64)])
    with Store.open((tmp_path / "a.db").rename(shared / "a.db")) as store:
        store.record(study(2), [passed(128)])
        assert [file.name for file in shared.iterdir()] == ["a.db"]
        assert [winning_block(store, study(n)) for n in (1, 2)] == [64, 128]


@pytest.mark.parametrize("read_only", [False, True])
def test_it_opens_after_a_writer_was_killed_in_the_middle(shared, read_only):
    with Store.open(shared / "a.db") as store:
        store.record(study(), [passed(64)])
    killed = """
import os, sqlite3
sqlite3.connect("a.db", isolation_level=None).executescript(
    "PRAGMA cache_size = 1; BEGIN; DELETE FROM winners; CREATE TABLE spill AS SELECT zeroblob(1000000)"
) and os._exit(0)
"""
    subprocess.run([sys.executable, "-c", killed], cwd=shared, check=True)
    assert (shared / "a.db-journal").exists()
    with Store.open(shared / "a.db", read_only=read_only) as store:
        assert winning_block(store, study()) == 64


@contextmanager
def encoded(postgres_url, encoding):
    url = locate(postgres_url).url
    name = f"{url.database}_encoded"
    with sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool).connect() as admin:
        admin.exec_driver_sql(f"CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
        try:
            yield url.set(database=name).render_as_string(hide_password=False)
        finally:
            admin.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


def test_postgres_in_sql_ascii_keeps_any_text(postgres_url):
    with encoded(postgres_url, "SQL_ASCII") as url:
        with Store.open(url) as store:
            store.save_kernel(SCHEMA, "v1")
            store.record(study(tag="größer"), [failed(128, detail="3 µs ≠ 行"), passed(64)])
        with Store.open(url, read_only=True) as store:
            [record] = store.snapshot(everything=True).studies
    assert (record.study, record.trials[0].detail) == (study(tag="größer"), "3 µs ≠ 行")


def test_postgres_in_a_narrow_encoding_is_refused_before_it_is_used(postgres_url):
    with encoded(postgres_url, "LATIN1") as url, pytest.raises(StoreError, match=r"is in LATIN1.*createdb"):
        Store.open(url)
