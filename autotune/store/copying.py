"""A whole database, as it is at one moment, in a SQLite file of its own."""

import sqlite3
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from tiletune import migrations
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.database import Database
from tiletune.autotune.store.location import locate
from tiletune.autotune.store.opening import migrate

_ROWS_A_READ = 5000


def copy(source: Database, target: Path) -> None:
    """`target` is new or empty. It gets the source's schema, though that is an older one."""
    with source.reading() as connection:
        revision = connection.exec_driver_sql(
            f"SELECT version_num FROM {migrations.VERSION_TABLE}"
        ).scalar_one()
        pages = connection.connection.dbapi_connection
        if isinstance(pages, sqlite3.Connection):
            with source.explaining("copy"), closing(sqlite3.connect(target)) as duplicate:
                pages.backup(duplicate)
        else:
            with closing(Database(locate(target), False, source.wait_s)) as database:
                migrate(database, revision)
                with database.writing() as into:
                    _copy_rows(connection, into)


def _copy_rows(source: sa.Connection, target: sa.Connection) -> None:
    present = sa.inspect(target)
    target.execute(t.counter.delete())
    for table in t.metadata.sorted_tables:
        if present.has_table(table.name):
            query = sa.select(*(table.c[column["name"]] for column in present.get_columns(table.name)))
            for part in (
                source.execute(query.execution_options(yield_per=_ROWS_A_READ)).mappings().partitions()
            ):
                target.execute(table.insert(), [dict(row) for row in part])
