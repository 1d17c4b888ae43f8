"""Connections to a SQLite file that users copy, replace, fill the disk under, and mount read-only.

The write-ahead log and its index go by the file's name, so a file that is moved into place inherits them.
The log is therefore emptied whenever writing pauses, no connection is kept for long without use, and
`log_ownership` stands guard for the times between.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from tiletune.autotune.store.connections import (
    LockedConnection,
    ReplacedError,
    Stamp,
    UnlockedConnection,
    error_name,
    looks_replaced,
    stamp_of,
    wait_until,
)
from tiletune.autotune.store.location import is_on_network
from tiletune.autotune.store.log_ownership import Presence

_TICK_S = 0.1
_KEPT_S = 0.5
_LONE_WRITE_S = 1.0
_LETTING_GO_S = 2.0
_TRIES_IF_DAMAGED = 4  # on a busy machine, another process may be slow to let go of an overwritten file
UNWRITABLE = ("SQLITE_CANTOPEN", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY")
C = TypeVar("C", bound=sqlite3.Connection)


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
            deadline, tries_left = time.monotonic() + self._wait_s, _TRIES_IF_DAMAGED
            while True:
                before = stamp_of(self.path)
                try:
                    connection = stack.enter_context(self._lending(writes))
                    break
                except sa.exc.DatabaseError:
                    tries_left -= stamp_of(self.path) == before  # else it is still being copied in
                    if not (self._seems_damaged and tries_left and time.monotonic() < deadline):
                        raise
            yield connection

    def guarding_a_write(self, connection: sa.Connection) -> AbstractContextManager[None]:
        return _locked_of(connection).guarding_a_write()

    @contextmanager
    def _lending(self, writes: bool) -> Iterator[sa.Connection]:
        connection = self._borrow()
        try:
            if connection is None:
                before = self.stamps()
                connection = self.engine.connect()
                connection.info["stamp"] = before[0]
            stamp = connection.info["stamp"]
            is_unlocked = isinstance(connection.connection.dbapi_connection, UnlockedConnection)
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
            self._seems_damaged |= looks_replaced(error)
            if connection:
                connection.close()
                if stamp != stamp_of(self.path) and looks_replaced(error):
                    raise ReplacedError from error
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
                if self.path.exists():  # `cp` empties it first
                    wait_until(lambda: stamp_of(self.path) is not None, min(_LETTING_GO_S, self._wait_s))
                if self._seems_damaged:  # the log's index is made afresh once no process has it open
                    time.sleep(min(_TICK_S, self._wait_s))
                    with closing(Presence(self.path, None)) as others:
                        wait_until(others.is_alone, min(_LETTING_GO_S, self._wait_s))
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
        raw = _locked_of(connection)
        self._has_logged = False
        raw.execute(f"PRAGMA busy_timeout = {round(wait_s * 1000)}")
        try:
            is_folded = raw.fold_log()
        except (sqlite3.Error, OSError):
            is_folded = False
        raw.execute(f"PRAGMA busy_timeout = {round(self._wait_s * 1000)}")
        if not is_folded:
            self._has_logged = True

    def _connect(self) -> sqlite3.Connection:
        has_journal = Path(f"{self.path}-journal").exists()
        if self._read_only and not (has_journal or self._log.exists() or is_writable(self.path)):
            return self._unlocked()
        try:
            return self._locked()
        except sqlite3.Error as error:
            is_unwritable = error_name(error).startswith(UNWRITABLE) and not looks_replaced(error)
            if has_journal or not is_unwritable or not stamp_of(self.path):
                raise
            return self._unlocked()

    def _locked(self) -> sqlite3.Connection:
        stamp = stamp_of(self.path)
        connection = self._opened(f"mode={self._mode()}", LockedConnection)
        try:
            connection.attach(self.path, stamp, not self._on_network, self._wait_s)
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
            return self._opened("mode=ro&immutable=1", UnlockedConnection)
        connection = self._opened("mode=ro&vfs=unix-none", UnlockedConnection)
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps the log's index in memory
        return connection

    def _opened(self, query: str, kind: type[C]) -> C:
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


def _locked_of(connection: sa.Connection) -> LockedConnection:
    raw = connection.connection.dbapi_connection
    assert isinstance(raw, LockedConnection)
    return raw


def is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
