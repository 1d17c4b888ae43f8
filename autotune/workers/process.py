"""The tuner's handles on the fork server and on each worker."""

import functools
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import IO, Any, Concatenate, Generic, ParamSpec, TypeVar

from tiletune.autotune.values.errors import InputError, TiletuneError
from tiletune.autotune.values.records import Status
from tiletune.autotune.workers.forkserver import MESSAGE_BYTES

Calls = TypeVar("Calls")
P = ParamSpec("P")
R = TypeVar("R")
SETUP_TIMEOUT_S = 600.0
_LOG_TAIL_BYTES = 2000
_IN_WORKER = "_TILETUNE_IN_WORKER"


class Cancelled(Exception):
    """The work was called off. What was measured until then is stored."""


class WorkerLostError(TiletuneError):
    """A worker died, failed or ran out of time. It has been ended; the next call starts another."""

    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class ForkServer:
    def __init__(self) -> None:
        if _IN_WORKER in os.environ:
            raise InputError(
                "a kernel's file starts tuning while the tuner imports it: "
                'put that under `if __name__ == "__main__":`'
            )
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        settings = {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            "OMP_NUM_THREADS": "1",
            _IN_WORKER: "1",
        }
        with theirs:
            # A session of its own keeps Ctrl-C from the workers, where it would look like a crash.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tiletune.autotune.workers.forkserver", str(theirs.fileno())],
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @functools.cached_property
    def gpus(self) -> int:
        """Waits until the server is ready. 0 means that kernels run in the interpreter."""
        greeting = self._receive()
        if isinstance(greeting, str):
            raise TiletuneError(f"torch and Triton could not be imported: {greeting}")
        return greeting

    def start(self, device_index: int | None, channel: int, log: int) -> int:
        """Forks a worker that talks and logs through those descriptors, and gives its process id."""
        return self._ask(device_index, (channel, log))

    def stop(self, pid: int) -> int:
        """Gives the worker's exit code."""
        return self._ask(pid, ())

    def _ask(self, argument: int | None, descriptors: tuple[int, ...]) -> int:
        with self._lock:
            _ = self.gpus
            try:
                socket.send_fds(self._control, [pickle.dumps(argument)], descriptors)
            except OSError as error:
                raise TiletuneError(f"the process that starts workers has ended: {error}") from None
            return self._receive()

    def _receive(self) -> Any:
        if not (message := self._control.recv(MESSAGE_BYTES)):
            raise TiletuneError("the process that starts workers has ended")
        return pickle.loads(message)

    def close(self) -> None:
        self._control.close()
        if "gpus" not in vars(self):  # still importing, and with no workers to end
            self._process.kill()
        self._process.wait()


class WorkerProcess(Generic[Calls]):
    """A process that is started when first called, and again after it is lost. One caller at a time."""

    def __init__(self, server: ForkServer, device_index: int | None) -> None:
        self._server, self._device_index = server, device_index
        self._running: tuple[int, Connection, IO[bytes]] | None = None
        self._abandoned = False
        self.trials = 0

    def call(
        self, timeout_s: float, method: Callable[Concatenate[Calls, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        if self._running and self._running[1].poll():  # it died while idle, which is nobody's fault
            self.stop()
        self._abandoned = False
        _, connection, log = self._running or self._start()
        log.truncate(0)
        try:
            connection.send((method.__name__, args, kwargs))
            if not connection.poll(timeout_s):
                self.stop()
                raise WorkerLostError(Status.TIMEOUT, f"no result within {timeout_s:g} s")
            succeeded, value = connection.recv()
        except (EOFError, OSError):
            last_words = _tail(log)
            code = self.stop()
            if self._abandoned:
                raise Cancelled from None
            cause = (
                f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            )
            raise WorkerLostError(Status.CRASHED, f"the worker {cause}{last_words}") from None
        if succeeded:
            return value
        if isinstance(value, TiletuneError):
            raise value
        self.stop()
        raise WorkerLostError(Status.CRASHED, value)

    def _start(self) -> tuple[int, Connection, IO[bytes]]:
        ours, theirs = multiprocessing.Pipe()
        log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        with theirs:
            pid = self._server.start(self._device_index, theirs.fileno(), log.fileno())
        self._running, self.trials = (pid, ours, log), 0
        return self._running

    def stop(self) -> int:
        """Ends the process and returns its exit code."""
        if self._running is None:
            return 0
        (pid, connection, log), self._running = self._running, None
        with connection, log:
            return self._server.stop(pid)

    def abandon(self) -> None:
        """From another thread: makes the call in progress raise Cancelled."""
        self._abandoned = True
        if running := self._running:
            with socket.fromfd(running[1].fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
                channel.shutdown(socket.SHUT_RDWR)


def _tail(log: IO[bytes]) -> str:
    size = os.fstat(log.fileno()).st_size
    text = os.pread(log.fileno(), _LOG_TAIL_BYTES, max(size - _LOG_TAIL_BYTES, 0)).decode(errors="replace")
    return f": {' '.join(text.split())[-300:]}" if text.strip() else ""
