"""Keeps a write-ahead log from being applied to any file but the one that it was written for.

SQLite pairs the two by name alone, and folding one file's log into another damages that one. Two things
pair them here: a lock that says which file the live connections have open, and a mark in the file's header.
"""

import fcntl
import os
import secrets
import shutil
import sqlite3
import struct
import zlib
from contextlib import closing, suppress
from pathlib import Path

from tiletune.autotune.values.records import now

_FLOCK = struct.Struct("hhqqi")  # type, whence, start, length, process
_INODES = 2**40
_NAMES = 2**22


class Presence:
    """Tells every process that a connection has this inode open under this name.

    It is a shared lock on one byte of the folder. Closing a descriptor of the file would drop SQLite's locks.
    Where the folder cannot be locked, nobody seems to be present.
    """

    def __init__(self, path: Path, inode: int | None) -> None:
        self._first = zlib.crc32(os.fsencode(path.name)) % _NAMES * _INODES
        self._own = self._first + (inode or 0) % _INODES
        self._folder: int | None = None
        with suppress(OSError):
            self._folder = os.open(path.parent, os.O_RDONLY)
        if inode is not None:
            self._ask(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, self._own, self._own + 1)

    def is_alone(self) -> bool:
        return self._is_free(self._first, self._first + _INODES)

    def all_have_the_same_file(self) -> bool:
        return self._is_free(self._first, self._own) and self._is_free(self._own + 1, self._first + _INODES)

    def close(self) -> None:
        self._ask(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, self._own, self._own + 1)  # a fork shares the lock
        if self._folder is not None:
            os.close(self._folder)
        self._folder = None

    __del__ = close

    def _is_free(self, start: int, end: int) -> bool:
        return self._ask(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, end) == fcntl.F_UNLCK

    def _ask(self, command: int, kind: int, start: int, end: int) -> int:
        if self._folder is not None and start < end:
            with suppress(OSError):
                request = _FLOCK.pack(kind, os.SEEK_SET, start, end - start, 0)
                return _FLOCK.unpack(fcntl.fcntl(self._folder, command, request))[0]
        return fcntl.F_UNLCK


def mark(connection: sqlite3.Connection) -> None:
    """The log then holds two marks: the file's present one, and the new one that it will give the file."""
    connection.execute(f"PRAGMA application_id = {_read(connection, 'user_version')}")
    connection.execute(f"PRAGMA user_version = {secrets.randbits(31)}")


def marks_agree(connection: sqlite3.Connection, path: Path) -> bool:
    """Call it inside a transaction, since no checkpoint takes the file past what that sees."""
    marks = _read(connection, "application_id"), _read(connection, "user_version")
    return _mark_in(path) in marks or _mark_in(path) in marks  # a checkpoint may tear one reading


def has_foreign_log(connection: sqlite3.Connection, path: Path) -> bool:
    connection.execute("BEGIN")
    try:
        return not marks_agree(connection, path)
    finally:
        connection.rollback()


def _mark_in(path: Path) -> int | None:
    """In the file itself, whatever its log holds. None where it is no database."""
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
            connection.execute("PRAGMA writable_schema = ON")  # a checkpoint writes the header before the end
            return _read(connection, "user_version")
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname != "SQLITE_NOTADB":
            raise
        return None


def _read(connection: sqlite3.Connection, pragma: str) -> int:
    return connection.execute(f"PRAGMA {pragma}").fetchone()[0]


def set_aside(log: Path) -> None:
    """Empties a foreign log. A copy is kept, since its own file may only have been moved."""
    with log.open("r+b") as source:
        fcntl.flock(source, fcntl.LOCK_EX)
        try:
            if os.fstat(source.fileno()).st_size:
                with Path(f"{log}.{now():%Y%m%dT%H%M%S%f}.bak").open("xb") as copy:
                    os.fchmod(copy.fileno(), os.fstat(source.fileno()).st_mode & 0o777)
                    shutil.copyfileobj(source, copy)
        finally:
            source.truncate(0)
