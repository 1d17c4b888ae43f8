"""The worker's loop: claim a run, carry it out, say how it ended."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Sequence

from tiletune.autotune.runs.heartbeat import Heartbeat
from tiletune.autotune.runs.jobs import ClaimedRun
from tiletune.autotune.runs.kernels import PermittedKernels
from tiletune.autotune.runs.report import READY
from tiletune.autotune.runs.request import RunRequest
from tiletune.autotune.store.leases import RENEW_S, process_name
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import StoreError, TiletuneError
from tiletune.autotune.values.runs import Claim, Run, RunState, WorkerRecord
from tiletune.autotune.values.work import PreparerCalls
from tiletune.autotune.workers.pool import WorkerPool

# A run that kills whatever takes it must not hold up the queue for ever.
MOST_DEATHS = 10
_POLL_S = 0.2
_OUTAGE_PAUSE_S = 3.0


class QueueWorker:
    """One worker process, from its start to its end."""

    def __init__(
        self,
        store: Store,
        pool: WorkerPool,
        load: Sequence[str],
        stop: threading.Event,
        say: Callable[[str], None],
    ) -> None:
        self._store, self._runs, self._pool, self._stop, self._say = store, store.queue, pool, stop, say
        self._permitted = PermittedKernels(store, pool, load)
        devices = [device.name for device in pool.devices]
        self._me = WorkerRecord(process_name(), devices, pool.environment.triton, self._permitted.names)
        self._announced = -RENEW_S

    def work(self) -> None:
        """Until `stop` is set. It outlasts an outage of the database."""
        self._pool.interrupt()
        self._announce()
        self._say(f"worker {self._me.name} {READY} {', '.join(self._me.devices)}, Triton {self._me.triton}")
        while not self._stop.is_set():
            try:
                self._announce()
                if not any(self._take(run) for run in self._runs.queued() if self._suits(run)):
                    self._stop.wait(_POLL_S)
            except StoreError as error:
                self._say(f"{error}; trying again")
                self._stop.wait(_OUTAGE_PAUSE_S)
        with contextlib.suppress(StoreError):  # the lease runs out by itself
            self._runs.retire(self._me)

    def _announce(self) -> None:
        if time.monotonic() - self._announced >= RENEW_S:
            self._runs.announce(self._me)
            self._announced = time.monotonic()

    def _suits(self, run: Run) -> bool:
        request = RunRequest.from_json(run.request or {})
        if request.obstacle(self._me):
            return False
        if request.kind == "tune":
            return True
        # What this worker cannot run it would skip, so it gives way to one that can run more.
        tuned = self._store.tuned()
        mine = request.reach(self._me, tuned)
        return all(request.reach(other, tuned) <= mine for other in self._runs.workers())

    def _take(self, run: Run) -> bool:
        self._check_pool()
        claim = self._runs.claim(run.id)
        try:
            if claim:
                self._say(f"run {run.id}: {run.kind} {'resumed' if claim.number > 1 else 'started'}")
                with self._runs.carrying_out(run):
                    self._say(f"run {run.id}: {self._carry_out(run, claim)}")
        finally:
            # Ending the pool's processes frees the GPU, and makes the next run import its kernels afresh.
            self._pool.interrupt()
        return claim is not None

    def _carry_out(self, run: Run, claim: Claim) -> str:
        claimed = ClaimedRun(
            self._store, self._pool, self._permitted, run.id, RunRequest.from_json(run.request or {})
        )
        heartbeat = Heartbeat(self._runs, self._pool, self._me, claim, run.progress, self._stop)
        try:
            if claim.deaths >= MOST_DEATHS:
                raise TiletuneError(f"given up: {claim.deaths} workers died or lost the database during it")
            with heartbeat:
                results = claimed.carry_out(heartbeat)
        except StoreError:
            raise  # the lease runs out, and the run goes on when the database is back
        except Exception as error:
            if heartbeat.called_off:
                self._runs.release(claim, heartbeat.progress, claimed.results_so_far())
                return "stopped"
            self._check_pool()
            self._runs.finish(
                claim, RunState.FAILED, heartbeat.progress, claimed.results_so_far(), _cause(error)
            )
            return f"failed: {error}"
        note = "" if results else "no winner is stored for it"
        progress = dataclasses.replace(heartbeat.progress, done=heartbeat.progress.total, note=note)
        self._runs.finish(claim, RunState.DONE, progress, results)
        return "done"

    def _check_pool(self) -> None:
        """Raises, and so ends this worker, if it can start no process: that is no fault of a run."""
        self._pool.prepare(PreparerCalls.targets_in, __package__)


def _cause(error: Exception) -> str:
    if isinstance(error, TiletuneError):
        return str(error)
    logging.getLogger(__name__).error("a run failed on a fault in tiletune", exc_info=error)
    return f"{type(error).__name__}: {error}"
