"""Keeps a claim alive while its run goes on, and stops the run when it should."""

import contextlib
import threading
from typing import Self

from tiletune.autotune.store.queue import RunQueue
from tiletune.autotune.sweep.progress import Cancelled, Observer
from tiletune.autotune.values.errors import StoreError
from tiletune.autotune.values.runs import Claim, Progress, WorkerRecord
from tiletune.autotune.workers.pool import WorkerPool

_BEAT_S = 0.5


class Heartbeat(Observer):
    """It beats from a thread of its own, so a long compile is never taken for a dead worker."""

    def __init__(
        self,
        runs: RunQueue,
        pool: WorkerPool,
        worker: WorkerRecord,
        claim: Claim,
        progress: Progress,
        stop: threading.Event,
    ) -> None:
        self.progress = progress
        self.called_off = False
        self._runs, self._pool, self._worker, self._claim, self._stop = runs, pool, worker, claim, stop
        self._earlier = 0
        self._ended = threading.Event()
        self._heart = threading.Thread(target=self._beat, name=f"run {claim.run}", daemon=True)

    def __enter__(self) -> Self:
        self._heart.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._heart.join()

    def start_at(self, done: int, total: int) -> None:
        """`done` shapes were finished under earlier claims, and the sweep will count only the rest."""
        self._earlier, self.progress = done, Progress(max(done, min(self.progress.done, total)), total)

    def advance(self, done: float, total: int, note: str) -> None:
        # A resumed sweep counts from nothing again, and catches up at once.
        reached = max(self.progress.done, round(min(self._earlier + done, self.progress.total), 3))
        self.progress = Progress(reached, self.progress.total, note)
        if self.called_off:
            raise Cancelled

    def _beat(self) -> None:
        while not self._ended.wait(_BEAT_S):
            with contextlib.suppress(StoreError):  # the sweep meets the same failure, and reports it
                self._runs.announce(self._worker)
                self.called_off |= not self._runs.renew(self._claim, self.progress)
            self.called_off |= self._stop.is_set()
            if self.called_off:
                self._pool.interrupt()
