"""A worker on every core, for compiling and the other work that needs no device."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Concatenate

from tiletune.autotune.values.records import Status
from tiletune.autotune.values.work import PreparerCalls
from tiletune.autotune.workers.process import (
    SETUP_TIMEOUT_S,
    ForkServer,
    P,
    R,
    WorkerLostError,
    WorkerProcess,
)

CompileFailure = tuple[Status, str]


class Compilers:
    def __init__(self, server: ForkServer, count: int) -> None:
        self.count = count
        # One more worker than compile threads, so that planning a shape never queues behind compiles.
        self.processes = [WorkerProcess[PreparerCalls](server, None) for _ in range(count + 1)]
        self._idle: queue.LifoQueue[WorkerProcess[PreparerCalls]] = queue.LifoQueue()
        for process in self.processes:
            self._idle.put(process)
        self._threads = ThreadPoolExecutor(count)
        self._jobs: dict[tuple[bytes, float], Future[CompileFailure | None]] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def _process(self) -> Iterator[WorkerProcess[PreparerCalls]]:
        process = self._idle.get()
        try:
            yield process
        finally:
            self._idle.put(process)

    def call(
        self, method: Callable[Concatenate[PreparerCalls, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        with self._process() as process:
            return process.call(SETUP_TIMEOUT_S, method, *args, **kwargs)

    def preload(self, target: str) -> None:
        for _ in range(self.count):
            self._threads.submit(self.call, PreparerCalls.load, target)

    def submit(self, target: str, job: bytes, timeout_s: float) -> Future[CompileFailure | None]:
        """Shapes that specialise alike send the same job, and share its compile."""
        with self._lock:
            if (job, timeout_s) not in self._jobs:
                self._jobs[job, timeout_s] = self._threads.submit(self._compile, target, job, timeout_s)
            return self._jobs[job, timeout_s]

    def _compile(self, target: str, job: bytes, timeout_s: float) -> CompileFailure | None:
        try:
            with self._process() as process:
                process.call(
                    SETUP_TIMEOUT_S, PreparerCalls.load, target
                )  # a slow import is no compile's fault
                reason = process.call(timeout_s, PreparerCalls.compile, job)
        except WorkerLostError as lost:
            return lost.status, f"while compiling: {lost}"
        return (Status.UNFIT, reason) if reason else None

    def cancel(self) -> None:
        with self._lock:
            for future in self._jobs.values():
                future.cancel()
            self._jobs.clear()
