"""Databases that are older, or set up otherwise, than most."""

import sqlite3
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from support.made_up import SCHEMA, failed, passed, study, winning_block
from tiletune.autotune.store.location import locate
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
        with pytest.raises(StoreError, match=r"needs 3\.35"), store.reading() as connection:
            connection.exec_driver_sql("SELECT syntax of a later release")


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
