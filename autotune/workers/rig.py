"""All of this machine's workers. The process that holds a Rig imports neither torch nor Triton."""

import contextlib
import functools
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Self

from tiletune.autotune.values.errors import InputError, KernelError
from tiletune.autotune.values.evidence import USUAL_TIMEOUT_S
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Device, Environment, Trial
from tiletune.autotune.values.work import Loaded, Problem
from tiletune.autotune.workers.compilers import Compilers
from tiletune.autotune.workers.lane import Lane
from tiletune.autotune.workers.process import ForkServer, WorkerLostError

_MOST_INTERPRETERS = 4
_MOST_COMPILERS = 64


class Rig:
    """Returns at once, while torch and Triton are imported in the background."""

    def __init__(self, timeout_s: float | None = None) -> None:
        if timeout_s is not None and not timeout_s > 0:
            raise InputError(f"--timeout must be a positive number of seconds, not {timeout_s}")
        self.timeout_s = timeout_s or USUAL_TIMEOUT_S
        self._server = ForkServer()
        self._cores = len(os.sched_getaffinity(0))
        self.compilers = Compilers(self._server, min(max(self._cores - 1, 1), _MOST_COMPILERS))
        self._users: Counter[Lane] = Counter()
        self._lock = threading.Lock()
        self._loaded: dict[str, Loaded] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.compilers.cancel()
        self._server.close()

    @functools.cached_property
    def lanes(self) -> list[Lane]:
        """One for each visible GPU or, with none, a few interpreters."""
        count = self._server.gpus or min(self._cores, _MOST_INTERPRETERS)
        with ThreadPoolExecutor(count) as threads:
            return list(threads.map(lambda index: Lane(self._server, index), range(count)))

    @property
    def devices(self) -> list[Device]:
        return list(dict.fromkeys(lane.device for lane in self.lanes))

    @property
    def environment(self) -> Environment:
        return self.lanes[0].environment

    def load(self, target: str) -> Loaded:
        if target not in self._loaded:
            self._loaded[target] = self.prepare("describe", target)
        return self._loaded[target]

    def load_all(self, place: str) -> list[Loaded]:
        """Every kernel that a file or module declares."""
        return [self.load(target) for target in self.prepare("targets_in", place)]

    def prepare(self, method: str, target: str, *arguments: Any) -> Any:
        """Calls a method of measure.preparer.Preparer."""
        try:
            return self.compilers.call(method, target, *arguments)
        except WorkerLostError as lost:
            raise KernelError(f"{target} could not be loaded: {lost}") from None

    @contextlib.contextmanager
    def lane(self, device: Device) -> Iterator[Lane]:
        """The least busy card of that model. Its users take turns, a trial at a time."""
        with self._lock:
            lane = min((lane for lane in self.lanes if lane.device == device), key=self._users.__getitem__)
            self._users[lane] += 1
        try:
            yield lane
        finally:
            with self._lock:
                self._users[lane] -= 1

    def compiled(
        self, lane: Lane, problem: Problem, configs: Sequence[Config], timeout_s: float
    ) -> Iterator[Config | Trial]:
        """Compiles on all cores. Yields each configuration when it is ready, or the trial of its failure."""
        waiting = {
            config: [self.compilers.submit(problem.target, job, timeout_s) for job in jobs]
            for config, jobs in zip(configs, lane.compile_jobs(problem, configs, timeout_s), strict=True)
        }
        finished = as_completed({future for futures in waiting.values() for future in futures})
        while waiting:
            ready = [config for config, futures in waiting.items() if all(f.done() for f in futures)]
            if not ready:
                next(finished)
            for config in ready:
                failure = next(filter(None, (future.result() for future in waiting.pop(config))), None)
                yield (
                    Trial(config, failure[0], detail=failure[1], timeout_s=timeout_s) if failure else config
                )

    def interrupt(self) -> None:
        """Calls off whatever the workers are doing. The rig can be used again, and imports kernels afresh."""
        self.compilers.cancel()
        self._loaded.clear()
        lanes = vars(self).get("lanes", ())
        for lane in lanes:
            lane.versions.clear()
        for worker in (*self.compilers.workers, *(lane.worker for lane in lanes)):
            with contextlib.suppress(OSError):  # it has just ended by itself
                worker.abandon()
