"""TILETUNE_RECORD: the shapes that a running program had no exact winner for, as a suite."""

import fcntl
import json
import os
import re
import time
from pathlib import Path
from typing import BinaryIO

from tiletune.autotune.lookup.query import Call
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.errors import TiletuneError

# The longest suite that `tiletune tune` reads.
MAX_SHAPES = 10_000
_LOCK_WAIT_S = 1.0
_STARTS_A_SUITE = re.compile(rb"(\xef\xbb\xbf)?\s*(\{.*\}\s*)?")


class RecordingError(TiletuneError):
    """Nothing more can be recorded in the file."""


def suite_row(call: Call) -> bytes | None:
    """None for a call that `tiletune tune` could not make again: it has no shape, or its kernel no place."""
    kernel = call.schema.name if call.schema.name in builtin_schemas() else call.schema.target
    if call.shape is None or not kernel or kernel.startswith("__main__:"):
        return None
    return json.dumps({"kernel": kernel, **call.schema.visible(call.shape)}).encode()


class Recorder:
    """Appends each row once, however many processes share the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows: set[int] = set()
        self._read_to = 0

    def add(self, row: bytes) -> None:
        try:
            with self.path.open("a+b") as file:
                _lock(file)
                ends_mid_line = self._catch_up(file)
                if hash(row) in self._rows:
                    return
                if len(self._rows) >= MAX_SHAPES:
                    raise RecordingError(f"{self.path} holds {MAX_SHAPES} shapes, the limit for a suite")
                file.write(b"\n" * ends_mid_line + row + b"\n")
        except OSError as error:
            raise RecordingError(f"cannot write {self.path}: {error.strerror}") from None

    def _catch_up(self, file: BinaryIO) -> bool:
        """Learns the rows added since the last look, and says whether the last of them lacks its newline."""
        if os.fstat(file.fileno()).st_size < self._read_to:
            self._rows, self._read_to = set(), 0
        file.seek(self._read_to)
        line = b"\n"
        for line in file:
            if self._rows <= {hash(b"")} and not _STARTS_A_SUITE.fullmatch(line):
                raise RecordingError(f"{self.path} is not a suite in JSON Lines, and adding would spoil it")
            self._rows.add(hash(line.strip()))
            self._read_to += len(line) if line.endswith(b"\n") else 0
        return not line.endswith(b"\n")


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
