"""Transactions, with every failure turned into a StoreError that names its cause."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from tiletune.autotune.store.engines import make_engine
from tiletune.autotune.store.location import Location
from tiletune.autotune.values.errors import StoreError

_SQLITE_CAUSES = {
    "SQLITE_FULL": "the disk is full; what was stored before is safe",
    "SQLITE_IOERR": "the disk is full or failing; what was stored before is safe",
    "SQLITE_BUSY": "another process kept it locked for more than {wait_s:g} s",
    "SQLITE_NOTADB": "it is not a database; it was left untouched",
    "SQLITE_CORRUPT": "it is damaged",
    "SQLITE_CANTOPEN": "the file cannot be opened; check the permissions on it and on its folder",
    "SQLITE_READONLY": "the file or its folder cannot be written to",
}
_OLDEST_SQLITE = (3, 35)  # the first with RETURNING


def sqlite_too_old() -> str | None:
    """What to tell a user whose Python has a SQLite that cannot write our databases."""
    if sqlite3.sqlite_version_info >= _OLDEST_SQLITE:
        return None
    found, needed = (".".join(map(str, each)) for each in (sqlite3.sqlite_version_info, _OLDEST_SQLITE))
    return (
        f"this Python has SQLite {found}, and tiletune needs {needed} or later. "
        "Use a Python from conda or uv, which bring their own, or PostgreSQL"
    )


class Database:
    def __init__(self, location: Location, read_only: bool, wait_s: float) -> None:
        self.location = location
        self.read_only = read_only
        self.wait_s = wait_s
        self.engine = make_engine(location, read_only, wait_s)
        # SQLite's writers wait for each other by sleeping and trying again. Threads can queue instead.
        self._turn = threading.Lock()

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """Every statement sees the same moment, and no writer is held up."""
        with self.explaining("read"), self.engine.connect() as connection:
            if self.location.path:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection
            connection.commit()  # a rollback would make psycopg forget its prepared statements

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """Committed at the end, or rolled back. SQLite runs one at a time; PostgreSQL is READ COMMITTED."""
        if self.read_only:
            raise StoreError(f"cannot write to the database {self.location.name}: it was opened read-only")
        with self.explaining("write to"), self._queued(), self.engine.connect() as connection:
            if self.location.path:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection
            connection.commit()

    @contextmanager
    def _queued(self) -> Iterator[None]:
        # A thread that waits too long goes on to SQLite's own lock, which has the last word.
        first = bool(self.location.path) and self._turn.acquire(timeout=self.wait_s)
        try:
            yield
        finally:
            if first:
                self._turn.release()

    @contextmanager
    def explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except (sa.exc.SQLAlchemyError, sqlite3.Error, OSError) as error:
            cause = getattr(error, "orig", None) or error
            message = f"cannot {action} the database {self.location.name}: {self._describe(cause)}"
            raise StoreError(message) from cause

    def _describe(self, cause: BaseException) -> str:
        code = getattr(cause, "sqlite_errorname", "")
        if code == "SQLITE_ERROR" and (too_old := sqlite_too_old()):
            return too_old
        for prefix, text in _SQLITE_CAUSES.items():
            if code.startswith(prefix):
                return text.format(wait_s=self.wait_s)
        return str(getattr(cause, "strerror", None) or cause).partition("\n")[0]

    def close(self) -> None:
        self.engine.dispose()
        if self.location.path and not self.read_only:
            # The last connection to close puts the log on the disk. Where others are open, we do.
            with suppress(OSError), Path(f"{self.location.path}-wal").open("rb") as log:
                os.fsync(log.fileno())
