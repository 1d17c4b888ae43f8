"""How connections are made to each kind of database."""

import math
import os
import sqlite3
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store.location import Location, is_on_network
from tiletune.autotune.values.errors import StoreError


def make_engine(location: Location, read_only: bool, wait_s: float) -> sa.Engine:
    if location.path:
        return _sqlite(location.path, read_only, wait_s)
    return _postgres(location, read_only, wait_s)


def _sqlite(path: Path, read_only: bool, wait_s: float) -> sa.Engine:
    on_network = is_on_network(path)

    def connect() -> sqlite3.Connection:
        uri = f"{path.as_uri()}?{_reading_mode(path, on_network) if read_only else 'mode=rwc'}"
        # No isolation level: `Database` begins transactions itself, so that DDL and reads are inside them.
        connection = sqlite3.connect(uri, wait_s, isolation_level=None, check_same_thread=False, uri=True)
        if read_only:
            connection.execute("PRAGMA query_only = ON")
        else:
            connection.execute("PRAGMA foreign_keys = ON")
            # With a write-ahead log, a commit then survives the process's death with no wait for the disk.
            connection.execute(f"PRAGMA synchronous = {'FULL' if on_network else 'NORMAL'}")
        return connection

    if read_only and not os.access(path.parent, os.W_OK):
        # A connection in immutable mode would never see a later change, so none is kept.
        return sa.create_engine("sqlite://", creator=connect, poolclass=sa.NullPool)
    return sa.create_engine("sqlite://", creator=connect, poolclass=sa.QueuePool, max_overflow=-1)


def _reading_mode(path: Path, on_network: bool) -> str:
    """The mode in which reading neither changes the file nor leaves others beside it."""
    if on_network and Path(f"{path}-journal").exists():
        return "mode=rw"  # nothing can be read until what a killed writer left is rolled back
    if any(Path(f"{path}-{log}").exists() for log in ("wal", "journal")):
        return "mode=ro"  # a connection that may write would fold the log into the file
    if not os.access(path.parent, os.W_OK):
        return "mode=ro&immutable=1"  # any other mode must create the log's index
    return "mode=rw"  # only this mode removes the log and its index on closing


def _postgres(location: Location, read_only: bool, wait_s: float) -> sa.Engine:
    patience = {} if "connect_timeout" in location.url.query else {"connect_timeout": math.ceil(wait_s) or 1}
    try:
        # Left to a database in SQL_ASCII, the encoding would make psycopg give every text as bytes.
        settings = {**patience, "client_encoding": "utf8"}
        engine = sa.create_engine(
            location.url, connect_args=settings, pool_pre_ping=True, pool_timeout=wait_s
        )
    except ImportError:
        raise StoreError("PostgreSQL needs psycopg: pip install 'tiletune[postgres]'") from None

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, record: Any) -> None:
        connection.execute(f"SET lock_timeout = {max(1, round(wait_s * 1000))}")
        if read_only:
            connection.execute("SET default_transaction_read_only = on")
        connection.commit()

    return engine
