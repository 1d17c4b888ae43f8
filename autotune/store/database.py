"""Transactions, with every failure turned into a StoreError that names its cause."""

import errno
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime

import sqlalchemy as sa

from tiletune.autotune.store import postgres, tables
from tiletune.autotune.store.connections import error_name
from tiletune.autotune.store.location import Location, UnwritableStoreError
from tiletune.autotune.store.sqlite_file import UNWRITABLE, SqliteFile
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
_UNWRITABLE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)
_CREATED_AT = sa.select(tables.runs.c.created_at).where(tables.runs.c.id == sa.bindparam("id"))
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
    """`prepare` is called before the first use of a file that has taken the place of the one opened.

    Nothing is written to a file that lacks one of `runs_under_way`, which says when each was created.
    """

    def __init__(self, location: Location, read_only: bool, wait_s: float) -> None:
        self.location = location
        self.read_only = read_only
        self.wait_s = wait_s
        self.prepare: Callable[[], None] = lambda: None
        self.runs_under_way: dict[int, datetime] = {}
        self._file = SqliteFile(location.path, read_only, wait_s) if location.path else None
        self.engine = self._file.engine if self._file else postgres.make_engine(location, read_only, wait_s)
        self._prepared = 0
        self._preparing = threading.Lock()
        # SQLite's writers wait for each other by sleeping and trying again. Threads can queue instead.
        self._turn = threading.Lock()

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """Every statement sees the same moment, and no writer is held up."""
        with self.explaining("read"), self.connected(writes=False) as connection:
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
        with self.explaining("write to"), self._queued(), self.connected(writes=True) as connection:
            if self._file:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                self._need_runs(connection)
            with self._file.guarding_a_write(connection) if self._file else nullcontext():
                yield connection
            connection.commit()

    def _need_runs(self, connection: sa.Connection) -> None:
        for run_id, created_at in list(self.runs_under_way.items()):
            if connection.scalar(_CREATED_AT, {"id": run_id}) != created_at:
                raise StoreError(
                    f"the database {self.location.name} was replaced during run {run_id}, which therefore "
                    "stops. Its trials so far went to the earlier file"
                )

    def connected(self, writes: bool) -> AbstractContextManager[sa.Connection]:
        """For the few statements that cannot run in a transaction."""
        if self._file is None:
            return self.engine.connect()
        self._file.notice_replacement()
        if self._prepared != self._file.replacements:
            with self._preparing:
                if self._prepared != (replacements := self._file.replacements):
                    self.prepare()
                    self._prepared = replacements
        return self._file.connected(writes)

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
            lacks_room = getattr(cause, "errno", None) in _UNWRITABLE_ERRNOS
            is_unwritable = lacks_room or error_name(cause).startswith(UNWRITABLE)
            raise (UnwritableStoreError if is_unwritable else StoreError)(message) from cause

    def _describe(self, cause: BaseException) -> str:
        code = error_name(cause)
        if code == "SQLITE_ERROR" and (too_old := sqlite_too_old()):
            return too_old
        for prefix, text in _SQLITE_CAUSES.items():
            if code.startswith(prefix):
                return text.format(wait_s=self.wait_s)
        return str(getattr(cause, "strerror", None) or cause).partition("\n")[0]

    def close(self) -> None:
        self.engine.dispose()
        if self._file:
            self._file.close()
