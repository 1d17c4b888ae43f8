"""The worker's loop: claim a run, carry it out, say how it ended."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Sequence

from tiletune.autotune.runs.jobs import Job
from tiletune.autotune.runs.kernels import Permitted
from tiletune.autotune.runs.order import Order
from tiletune.autotune.runs.watch import Watch
from tiletune.autotune.store import run_winners
from tiletune.autotune.store.leases import RENEW_S, Worker, process_name
from tiletune.autotune.store.runs import Claim, Run, Runs, State
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import StoreError, TiletuneError
from tiletune.autotune.workers.rig import Rig

# A run that kills whatever takes it must not hold up the queue for ever.
MOST_DEATHS = 10
_POLL_S = 0.2
_OUTAGE_PAUSE_S = 3.0


class Shift:
    """One worker process, from its start to its end."""

    def __init__(
        self, store: Store, rig: Rig, load: Sequence[str], stop: threading.Event, say: Callable[[str], None]
    ) -> None:
        self._store, self._runs, self._rig, self._stop, self._say = store, Runs(store), rig, stop, say
        self._permitted = Permitted(store, rig, load)
        devices = [device.name for device in rig.devices]
        self._me = Worker(process_name(), devices, rig.environment.triton, self._permitted.names)
        self._announced = -RENEW_S

    def work(self) -> None:
        """Until `stop` is set. It outlasts an outage of the database."""
        self._rig.interrupt()
        self._announce()
        self._say(f"worker {self._me.name} is ready: {', '.join(self._me.devices)}, Triton {self._me.triton}")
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
        order = Order.from_json(run.request or {})
        if order.obstacle(self._me):
            return False
        if order.kind == "tune":
            return True
        # What this worker cannot run it would skip, so it gives way to one that can run more.
        tuned = run_winners.tuned(self._store)
        mine = order.reach(self._me, tuned)
        return all(order.reach(other, tuned) <= mine for other in self._runs.workers())

    def _take(self, run: Run) -> bool:
        self._check_rig()
        claim = self._runs.claim(run.id)
        try:
            if claim:
                self._say(f"run {run.id}: {run.kind} {'resumed' if claim.number > 1 else 'started'}")
                self._say(f"run {run.id}: {self._carry_out(run, claim)}")
        finally:
            # Ending the rig's processes frees the GPU, and makes the next run import its kernels afresh.
            self._rig.interrupt()
        return claim is not None

    def _carry_out(self, run: Run, claim: Claim) -> str:
        job = Job(self._store, self._rig, self._permitted, run.id, Order.from_json(run.request or {}))
        watch = Watch(self._runs, self._rig, self._me, claim, run.progress, self._stop)
        try:
            if claim.deaths >= MOST_DEATHS:
                raise TiletuneError(f"given up: {claim.deaths} workers died or lost the database during it")
            with watch:
                results = job.carry_out(watch)
        except StoreError:
            raise  # the lease runs out, and the run goes on when the database is back
        except Exception as error:
            if watch.called_off:
                self._runs.release(claim, watch.progress, job.results_so_far())
                return "stopped"
            self._check_rig()
            self._runs.finish(claim, State.FAILED, watch.progress, job.results_so_far(), _cause(error))
            return f"failed: {error}"
        note = "" if results else "no winner is stored for it"
        progress = dataclasses.replace(watch.progress, done=watch.progress.total, note=note)
        self._runs.finish(claim, State.DONE, progress, results)
        return "done"

    def _check_rig(self) -> None:
        """Raises, and so ends this worker, if it can start no process: that is no fault of a run."""
        self._rig.prepare("targets_in", __package__)


def _cause(error: Exception) -> str:
    if isinstance(error, TiletuneError):
        return str(error)
    logging.getLogger(__name__).error("a run failed on a fault in tiletune", exc_info=error)
    return f"{type(error).__name__}: {error}"
