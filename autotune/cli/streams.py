"""Standard output and error that may be full, closed, or a pipe whose reader has left."""

import errno
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tiletune.autotune.cli.output import notice


class _ForgivingFile(io.FileIO):
    """Keeps the first error, and drops all that is written from then on."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        if self.failure is None:
            try:
                return super().write(data)
            except OSError as error:
                self.failure = error
        return len(data)


def _forgiving(name: str) -> _ForgivingFile:
    old = getattr(sys, name)
    # Python leaves None for a closed stream. Writing to a descriptor opened for reading fails as it would.
    raw = _ForgivingFile(old.fileno() if old else os.open(os.devnull, os.O_RDONLY), "w", closefd=False)
    by_line = bool(old and (old.line_buffering or old.write_through))
    text = io.TextIOWrapper(io.BufferedWriter(raw), old and old.encoding, "backslashreplace", None, by_line)
    setattr(sys, name, text)
    return raw


@contextmanager
def guarded_streams() -> Iterator[None]:
    """The command finishes its work and its files. Lost output then shows in the exit status."""
    output = _forgiving("stdout")
    _forgiving("stderr")
    status: str | int | None = None
    try:
        yield
    except SystemExit as stop:
        status = stop.code
    sys.stdout.flush()
    if output.failure and output.failure.errno == errno.EPIPE:
        status = status or 128 + signal.SIGPIPE  # in silence, as any program before `| head`
    elif output.failure:
        cause = "it is closed" if output.failure.errno == errno.EBADF else output.failure.strerror
        notice(f"error: cannot write to standard output: {cause}")
        status = 2
    sys.exit(status)
