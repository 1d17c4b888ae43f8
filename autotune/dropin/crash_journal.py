"""What a process compiles and launches, written down first, so that the next can tell what killed it.

A journal is a file of JSON lines. Its writer holds a lock, which the system lifts however the process ends.
Python's fault handler adds which thread a fatal signal arose in.
"""

import contextlib
import faulthandler
import fcntl
import json
import os
import re
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tiletune.autotune.values.mappings import Config

Stage = Literal["compile", "launch"]
_FATAL = re.compile(r"Fatal Python error: (.+)")
_THREAD = re.compile(r"Current thread (0x[0-9a-f]+)")


@dataclass(frozen=True)
class Suspect:
    """Work that a dead process left unfinished. Without a `signal`, it may have been killed from outside."""

    config: Config
    stage: Stage
    signal: str | None


class CrashJournal:
    """Where it cannot be written, work goes on without them."""

    def __init__(self, prefix: Path | None) -> None:
        self._prefix = prefix
        self._file: int | None = None

    def take_suspects(self) -> list[Suspect]:
        """Reads and removes the journals of dead processes."""
        suspects = []
        with contextlib.suppress(OSError):
            for path in self._prefix.parent.glob(f"{self._prefix.name}.*.note") if self._prefix else ():
                with contextlib.suppress(OSError), path.open("r+", errors="replace") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
                    suspects += _suspects(file.read())
        return suspects

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if self._prefix:
                with contextlib.suppress(OSError):
                    self._begin(self._prefix, undo)
            yield

    def _begin(self, prefix: Path, undo: contextlib.ExitStack) -> None:
        prefix.parent.mkdir(exist_ok=True)
        draft = prefix.with_suffix(f".{uuid.uuid4().hex}.new")
        file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        undo.callback(os.close, file)
        undo.callback(_remove, draft)
        # It takes its name only once locked, or another process would take it for a dead one's.
        fcntl.flock(file, fcntl.LOCK_EX)
        draft.rename(draft.with_suffix(".note"))
        self._file = file
        undo.callback(setattr, self, "_file", None)
        if not faulthandler.is_enabled():
            faulthandler.enable(file)
            undo.callback(faulthandler.disable)

    @contextlib.contextmanager
    def about(self, stage: Stage, config: Config) -> Iterator[None]:
        self._write([threading.get_ident(), stage, config])
        try:
            yield
        finally:
            self._write([threading.get_ident(), None, None])

    def _write(self, entry: list) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                os.write(self._file, f"\n{json.dumps(entry)}\n".encode())


def _remove(draft: Path) -> None:
    with contextlib.suppress(OSError):
        draft.unlink(missing_ok=True)
        draft.with_suffix(".note").unlink(missing_ok=True)
        draft.parent.rmdir()


def _suspects(text: str) -> list[Suspect]:
    work = {}
    for line in text.splitlines():
        with contextlib.suppress(ValueError, TypeError):
            thread, stage, config = json.loads(line)
            work[thread] = (Config(config), stage) if stage else None
    fatal, where = _FATAL.search(text), _THREAD.search(text)
    if fatal and where:
        return [Suspect(*last, fatal[1])] if (last := work.get(int(where[1], 16))) else []
    return [Suspect(*last, None) for last in work.values() if last]
