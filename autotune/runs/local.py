"""The worker that `serve` keeps beside itself."""

import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import IO, Self

from tiletune.autotune.runs.report import READY

_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 60.0
_LAST_LINES = 12
_LAST_WORDS_S = 2.0


class LocalWorker:
    """Started again whenever it dies. It stops when its standard input closes, however this process ends.

    `fault` is what it last said, for as long as it dies before it is ready.
    """

    def __init__(
        self, database_url: str, load: Sequence[str], timeout_s: float | None, say: Callable[[str], None]
    ) -> None:
        self._command = [sys.executable, "-m", "tiletune", "worker", "--follow-stdin"]
        self._command += [f"--load={place}" for place in load]
        self._command += [f"--timeout={timeout_s}"] if timeout_s else []
        self._environment = os.environ | {"TILETUNE_DB": database_url}  # `ps` would show a password in --db
        self._say = say
        self.fault: str | None = None
        self._closed = threading.Event()
        self._theirs, self._ours = os.pipe()
        self._keeper = threading.Thread(target=self._keep, name="local worker", daemon=True)

    def __enter__(self) -> Self:
        self._keeper.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        os.close(self._ours)
        self._keeper.join()
        os.close(self._theirs)

    def _keep(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while not self._closed.is_set():
            started = time.monotonic()
            status = self._run()
            if time.monotonic() - started > _LONGEST_PAUSE_S:
                pause_s = _FIRST_PAUSE_S
            if not self._closed.is_set():
                self._say(f"the local worker ended with status {status}; starting another in {pause_s:g} s")
            self._closed.wait(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _run(self) -> int:
        # In a session of its own, it hears of Ctrl-C only through the pipe.
        process = subprocess.Popen(
            self._command,
            stdin=self._theirs,
            stderr=subprocess.PIPE,
            env=self._environment,
            start_new_session=True,
            errors="replace",
        )
        ready, last = threading.Event(), deque[str](maxlen=_LAST_LINES)
        relay = threading.Thread(target=self._relay, args=(process.stderr, ready, last), daemon=True)
        relay.start()
        status = process.wait()
        relay.join(_LAST_WORDS_S)  # a process that it started may hold the pipe open
        if not ready.is_set():
            self.fault = "\n".join(last).removeprefix("error: ") or f"it ended with status {status}"
        return status

    def _relay(self, lines: IO[str], ready: threading.Event, last: deque[str]) -> None:
        with lines:
            for line in lines:
                last.append(line.rstrip())
                self._say(last[-1])
                if READY in line:
                    ready.set()
                    self.fault = None
