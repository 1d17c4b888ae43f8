"""A worker on every core, for compiling and the other work that needs no device."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tiletune.autotune.values.records import Status
from tiletune.autotune.workers.process import SETUP_TIMEOUT_S, ForkServer, Worker, WorkerLostError

Failure = tuple[Status, str]


class Compilers:
    def __init__(self, server: ForkServer, count: int) -> None:
        self.count = count
        # One more worker than compile threads, so that planning a shape never queues behind compiles.
        self.workers = [Worker(server, None) for _ in range(count + 1)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self.workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(count)
        self._jobs: dict[tuple[bytes, float], Future[Failure | None]] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def _worker(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def call(self, method: str, *arguments: Any) -> Any:
        with self._worker() as worker:
            return worker.call(SETUP_TIMEOUT_S, method, *arguments)

    def submit(self, target: str, job: bytes, timeout_s: float) -> Future[Failure | None]:
        """Shapes that specialise alike send the same job, and share its compile."""
        with self._lock:
            if (job, timeout_s) not in self._jobs:
                self._jobs[job, timeout_s] = self._threads.submit(self._compile, target, job, timeout_s)
            return self._jobs[job, timeout_s]

    def _compile(self, target: str, job: bytes, timeout_s: float) -> Failure | None:
        try:
            with self._worker() as worker:
                worker.call(SETUP_TIMEOUT_S, "load", target)  # a slow import is no configuration's fault
                reason = worker.call(timeout_s, "compile", job)
        except WorkerLostError as lost:
            return lost.status, f"while compiling: {lost}"
        return (Status.UNFIT, reason) if reason else None

    def cancel(self) -> None:
        with self._lock:
            for future in self._jobs.values():
                future.cancel()
            self._jobs.clear()
