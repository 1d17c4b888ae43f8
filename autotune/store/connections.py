"""Connections to a SQLite file, and how one tells that the file is no longer the one it opened."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tiletune.autotune.store import log_ownership
from tiletune.autotune.store.log_ownership import Presence

_POLL_S = 0.01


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


class ReplacedError(sqlite3.OperationalError):
    def __init__(self) -> None:
        super().__init__("another file took its place meanwhile, and was left untouched; try again")


def looks_replaced(error: BaseException) -> bool:
    is_known = isinstance(getattr(error, "orig", error), ReplacedError)
    return is_known or error_name(error).startswith(("SQLITE_CORRUPT", "SQLITE_IOERR_SHORT_READ"))


class LockedConnection(sqlite3.Connection):
    _path: Path
    _log: Path
    _stamp: Stamp | None = None  # the file's, when the log was last known to be its own
    _presence: Presence | None = None
    _has_log = False

    def attach(self, path: Path, before: Stamp | None, is_local: bool, wait_s: float) -> None:
        """Opens the log, if it is this file's. `before` is the file's stamp from before it was opened."""
        self._path, self._log, self._stamp = path, Path(f"{path}-wal"), before
        if is_local:
            # Those who have the file that bore the name before must first fold their log into that one.
            presence = self._presence = Presence(path, before.inode if before else path.stat().st_ino)
            if not wait_until(lambda: self.is_moved() or presence.all_have_the_same_file(), wait_s):
                raise sqlite3.OperationalError("it was replaced, and a process still holds the earlier file")
        if self.is_moved():
            raise ReplacedError
        self.execute("PRAGMA schema_version")  # makes the log's index now, or fails
        self._stamp, self._has_log = before or stamp_of(path), is_local
        if self._disown_foreign_log() or self.is_moved():
            raise ReplacedError

    def is_moved(self) -> bool:
        try:
            return self._stamp is not None and self._path.stat().st_ino != self._stamp.inode
        except OSError:
            return True

    @contextmanager
    def guarding_a_write(self) -> Iterator[None]:
        """Inside a transaction: marks a new log as this file's, and raises if the file is replaced."""
        # Only while the log is empty is the file's present mark sure to outlast a power cut.
        if self._has_log and not stamp_of(self._log):
            log_ownership.mark(self)
        yield
        stamp = stamp_of(self._path)
        if self.is_moved():
            raise ReplacedError
        if self._has_log and stamp != self._stamp:
            if not log_ownership.marks_agree(self, self._path):
                raise ReplacedError
            self._stamp = stamp

    def fold_log(self) -> bool:
        """Into the file that it was written for, even one that has lost its name. Says whether it could."""
        if self._stamp != stamp_of(self._path) and self._disown_foreign_log():
            return False
        [(is_blocked, *_)] = self.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        return not is_blocked

    def _disown_foreign_log(self) -> bool:
        """Whether the log was another file's, which is then kept from this one."""
        if self.is_moved() or not (stamp_of(self._log) and log_ownership.has_foreign_log(self, self._path)):
            return False
        if not self.is_moved():
            log_ownership.set_aside(self._log)
        return True

    def close(self) -> None:
        """SQLite would fold the log into a file that was overwritten, and not into one that was moved."""
        with suppress(sqlite3.Error, OSError):
            if self._has_log and self._stamp != stamp_of(self._path):
                self.rollback()
                if self.is_moved():
                    self.execute("PRAGMA busy_timeout = 0")
                    self.fold_log()
                else:
                    self._disown_foreign_log()
        super().close()
        if self._presence:
            self._presence.close()


class UnlockedConnection(sqlite3.Connection):
    """It needs no index for the log, and so no room on the disk, but nothing keeps a writer from it."""


def wait_until(holds: Callable[[], bool], limit_s: float) -> bool:
    deadline = time.monotonic() + limit_s
    while not (has_held := holds()) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return has_held
