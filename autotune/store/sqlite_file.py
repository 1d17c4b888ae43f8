"""Connections to a SQLite file that users copy, replace, fill the disk under, and mount read-only.

The write-ahead log and its index go by the file's name, so a file that is moved into place inherits them.
The log is therefore emptied whenever writing pauses, and no connection is kept for long without use.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from tiletune.autotune.store.location import is_on_network

_TICK_S = 0.1
_KEPT_S = 0.5
_LONE_WRITE_S = 1.0
_TRIES_IF_DAMAGED = 4  # on a busy machine, another process may be slow to let go of an overwritten file
UNWRITABLE = ("SQLITE_CANTOPEN", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY")


class Stamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int


def stamp_of(path: Path) -> Stamp | None:
    """None for a file that is missing or empty."""
    try:
        status = path.stat()
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns) if status.st_size else None


def error_name(error: BaseException) -> str:
    return getattr(getattr(error, "orig", error), "sqlite_errorname", "")


class _UnlockedConnection(sqlite3.Connection):
    """It needs no index for the log, and so no room on the disk, but nothing keeps a writer from it."""


class SqliteFile:
    """Lends connections to threads. `replacements` counts the times that another file took the name."""

    def __init__(self, path: Path, read_only: bool, wait_s: float) -> None:
        self.path, self._read_only, self._wait_s = path, read_only, wait_s
        self._log = Path(f"{path}-wal")
        self._on_network = is_on_network(path)
        self.engine = sa.create_engine("sqlite://", creator=self._connect, poolclass=sa.NullPool)
        self.replacements = 0
        self._state = threading.Condition()
        self._spare: list[sa.Connection] = []
        self._lent = 0
        self._inode: int | None = None
        self._may_create = True
        self._seems_damaged = self._has_logged = False
        self._used_at = self._written_at = 0.0
        self._keeper: threading.Thread | None = None
        self._closed = threading.Event()

    def stamps(self) -> tuple[Stamp | None, Stamp | None]:
        return stamp_of(self.path), stamp_of(self._log)

    @contextmanager
    def connected(self, writes: bool) -> Iterator[sa.Connection]:
        with ExitStack() as stack:
            for tries_left in reversed(range(_TRIES_IF_DAMAGED)):
                try:
                    connection = stack.enter_context(self._lending(writes))
                    break
                except sa.exc.DatabaseError:
                    if not (self._seems_damaged and tries_left):
                        raise
            yield connection

    @contextmanager
    def _lending(self, writes: bool) -> Iterator[sa.Connection]:
        connection = self._borrow()
        try:
            if connection is None:
                before = self.stamps()
                connection = self.engine.connect()
                connection.info["stamp"] = before[0]
            is_unlocked = isinstance(connection.connection.dbapi_connection, _UnlockedConnection)
            if is_unlocked and writes:
                self._locked().close()  # raises the cause
            yield connection
            if is_unlocked:
                connection.close()
                if self.stamps() != before:
                    raise sqlite3.OperationalError("it changed while it was being read; try again")
            elif writes:
                self._after_writing(connection)
        except BaseException as error:
            # A file that was overwritten in place looks damaged until all have let go of the log's index.
            self._seems_damaged |= error_name(error).startswith("SQLITE_CORRUPT")
            if connection:
                connection.close()
            raise
        finally:
            self._take_back(connection)

    def notice_replacement(self) -> None:
        with self._state:
            if not self._is_replaced():
                return
            self._state.wait_for(lambda: not (self._lent and self._is_replaced()), self._wait_s)
            if self._is_replaced():
                self._let_go(self._wait_s)
                time.sleep(min(2.5 * _TICK_S, self._wait_s))  # for other processes to do the same
                self._inode, self._seems_damaged = None, False
                self.replacements += 1

    def close(self) -> None:
        self._closed.set()
        if keeper := self._keeper:
            keeper.join()
        with self._state:
            self._let_go(min(2.5 * _TICK_S, self._wait_s))
        if not self._read_only and stamp_of(self._log):  # a reader kept it from being emptied
            with suppress(OSError), self._log.open("rb") as log:
                os.fsync(log.fileno())

    def _is_replaced(self) -> bool:
        stamp = stamp_of(self.path)
        return self._seems_damaged or self._inode not in (None, stamp and stamp.inode)

    def _borrow(self) -> sa.Connection | None:
        with self._state:
            self.notice_replacement()
            stamp = stamp_of(self.path)
            self._inode = self._inode or (stamp and stamp.inode)
            self._lent += 1
            # With a log, SQLite trusts the pages that it holds, though the file was written over.
            while self._spare and self._spare[-1].info["stamp"] != stamp:
                self._spare.pop().close()
            return self._spare.pop() if self._spare else None

    def _take_back(self, connection: sa.Connection | None) -> None:
        with self._state:
            self._lent -= 1
            self._used_at = time.monotonic()
            self._state.notify_all()
            if connection is None or connection.closed:
                return
            self._spare.append(connection)
            if self._closed.is_set():
                self._let_go(0.0)
            elif self._keeper is None:
                self._keeper = threading.Thread(target=self._keep, name="keeper of a database", daemon=True)
                self._keeper.start()

    def _after_writing(self, connection: sa.Connection) -> None:
        """A write on its own, as a worker's heartbeat is, goes to the file at once."""
        is_alone = time.monotonic() - self._written_at > _LONE_WRITE_S
        self._written_at, self._has_logged = time.monotonic(), True
        if is_alone:
            self._empty_log(connection, 0.0)
        if is_alone or self._on_network:
            connection.info["stamp"] = stamp_of(self.path)

    def _keep(self) -> None:
        log = None
        while not self._closed.wait(_TICK_S):
            with self._state:
                before, log = log, stamp_of(self._log)
                if self._is_replaced():
                    self._let_go(self._wait_s)
                elif self._spare and self._spare[-1].info["stamp"] != stamp_of(self.path):
                    self._let_go(0.0)
                elif log and log == before and self._spare and not self._read_only:
                    self._empty_log(self._spare[-1], 0.0)
                elif time.monotonic() - self._used_at > _KEPT_S:
                    self._let_go(0.0)
                if not self._spare:
                    self._keeper = None
                    return

    def _let_go(self, wait_s: float) -> None:
        """What we have logged goes to the file that it was meant for, even one that has lost its name."""
        if self._spare and self._has_logged:
            self._empty_log(self._spare[-1], wait_s)
        while self._spare:
            self._spare.pop().close()

    def _empty_log(self, connection: sa.Connection, wait_s: float) -> None:
        """Where a reader or a full disk prevents it, the log keeps the data until the next try."""
        raw = connection.connection.dbapi_connection
        assert isinstance(raw, sqlite3.Connection)
        self._has_logged = False
        raw.execute(f"PRAGMA busy_timeout = {round(wait_s * 1000)}")
        try:
            [(is_blocked, *_)] = raw.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        except sqlite3.Error:
            is_blocked = True
        raw.execute(f"PRAGMA busy_timeout = {round(self._wait_s * 1000)}")
        if is_blocked:
            self._has_logged = True

    def _connect(self) -> sqlite3.Connection:
        has_journal = Path(f"{self.path}-journal").exists()
        if self._read_only and not (has_journal or self._log.exists() or is_writable(self.path)):
            return self._unlocked()
        try:
            return self._locked()
        except sqlite3.Error as error:
            if has_journal or not error_name(error).startswith(UNWRITABLE) or not stamp_of(self.path):
                raise
            return self._unlocked()

    def _locked(self) -> sqlite3.Connection:
        connection = self._opened(f"mode={self._mode()}", sqlite3.Connection)
        try:
            connection.execute("PRAGMA schema_version")  # makes the log's index now, or fails
            if self._read_only:
                connection.execute("PRAGMA query_only = ON")
            else:
                connection.execute("PRAGMA foreign_keys = ON")
                # With a log, a commit then survives the process's death with no wait for the disk.
                connection.execute(f"PRAGMA synchronous = {'FULL' if self._on_network else 'NORMAL'}")
        except BaseException:
            connection.close()
            raise
        self._may_create = False
        return connection

    def _unlocked(self) -> sqlite3.Connection:
        if not stamp_of(self._log):
            return self._opened("mode=ro&immutable=1", _UnlockedConnection)
        connection = self._opened("mode=ro&vfs=unix-none", _UnlockedConnection)
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps the log's index in memory
        return connection

    def _opened(self, query: str, kind: type[sqlite3.Connection]) -> sqlite3.Connection:
        uri = f"{self.path.as_uri()}?{query}"
        # No isolation level: `Database` begins transactions itself, so that DDL and reads are inside them.
        connection = sqlite3.connect(
            uri, self._wait_s, isolation_level=None, check_same_thread=False, factory=kind, uri=True
        )
        connection.execute("PRAGMA temp_store = MEMORY")  # a large sort must not need the disk
        return connection

    def _mode(self) -> str:
        """A reader's is one that neither changes the file nor leaves others beside it."""
        if not self._read_only:
            return "rwc" if self._may_create else "rw"
        has_journal = Path(f"{self.path}-journal").exists()
        if self._on_network and has_journal:
            return "rw"  # nothing can be read until what a killed writer left is rolled back
        # A connection that may write folds a log into the file, but only such a one removes the log it made.
        return "ro" if has_journal or self._log.exists() else "rw"


def is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
