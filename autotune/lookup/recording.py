"""TILETUNE_RECORD: the shapes that a running program had no exact winner for, as a suite."""

import fcntl
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tiletune.autotune.lookup.query import Query
from tiletune.autotune.values.catalog import builtin_schemas, installed_targets
from tiletune.autotune.values.errors import InputError, TiletuneError

MAX_SHAPES = 10_000
_LOCK_WAIT_S = 1.0
_SUITE_OPENING = re.compile(rb'\s*\{.*"kernel"', re.IGNORECASE)
_KERNEL_PLACE = re.compile(r"(.+\.py|[\w.]+):[\w.]+")


class RecordingError(TiletuneError):
    """Nothing more can be recorded in the file."""


def suite_row(query: Query) -> bytes | None:
    """None for a call that `tiletune tune` could not make again: it has no shape, or its kernel no place."""
    kernel = query.schema.name if query.schema.name in builtin_schemas() else query.schema.target
    if query.shape is None or not kernel or kernel.startswith("__main__:"):
        return None
    return json.dumps({"kernel": kernel, **query.schema.visible(query.shape)}).encode()


class Recorder:
    """Appends each row once, however many processes share the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows: set[int] = set()
        self._read_to = 0
        self._checked_inode: int | None = None

    def add(self, row: bytes) -> None:
        try:
            if not self._is_as_checked():
                self._rows, self._read_to = set(), 0
                _check(self.path)
            with self.path.open("a+b") as file:
                _lock(file)
                self._checked_inode = os.fstat(file.fileno()).st_ino
                ends_mid_line = self._catch_up(file)
                if hash(row) in self._rows:
                    return
                if len(self._rows) >= MAX_SHAPES:
                    raise RecordingError(f"{self.path} holds {MAX_SHAPES} shapes, the limit for a recording")
                file.write(b"\n" * ends_mid_line + row + b"\n")
        except OSError as error:
            raise RecordingError(f"cannot write {self.path}: {error.strerror}") from None
        except InputError as error:
            raise RecordingError(str(error)) from None

    def _is_as_checked(self) -> bool:
        """False once the file is deleted, replaced or cut short."""
        with suppress(FileNotFoundError):
            status = self.path.stat()
            return status.st_ino == self._checked_inode and status.st_size >= self._read_to
        return False

    def _catch_up(self, file: BinaryIO) -> bool:
        """Learns the rows added since the last look, and says whether the last of them lacks its newline."""
        file.seek(self._read_to)
        line = b"\n"
        for line in file:
            self._rows.add(hash(line.strip()))
            self._read_to += len(line) if line.endswith(b"\n") else 0
        return not line.endswith(b"\n")


def _check(path: Path) -> None:
    # It brings SQLAlchemy, which a program that records nothing need not wait for.
    from tiletune.autotune.exchange.destination import Destination, FileKind

    kind = FileKind("a suite in JSON Lines", _SUITE_OPENING, _fault_of_suite)
    destination = Destination(str(path), kind, advice="name another file")
    if destination.is_stream:
        raise RecordingError(f"{path} is a pipe or a device, and must be a file")
    destination.check()


def _fault_of_suite(path: Path) -> str | None:
    """A data set may have a `kernel` column too, so the test is whether `tiletune tune` would read it."""
    from tiletune.autotune.suites.files import read_text
    from tiletune.autotune.suites.read import parse_suite

    try:
        with path.open("rb") as file:
            _lock(file)  # so that no row is seen half written
            text = read_text(path, "suite")
        installed = installed_targets()
        for entry in parse_suite(text, path):
            if entry.kernel not in installed and not _KERNEL_PLACE.fullmatch(entry.kernel):
                raise InputError(f"{entry.place}: there is no such kernel")
    except InputError as error:
        return f"is not a suite in JSON Lines that can be tuned ({error})"
    return None


def _lock(file: BinaryIO) -> None:
    """Held until the file is closed. A process that was stopped while holding it must not stop this one."""
    deadline = time.monotonic() + _LOCK_WAIT_S
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.001)
