"""All of this machine's workers. The process that holds a WorkerPool imports neither torch nor Triton."""

import contextlib
import functools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Concatenate, Self

from tiletune.autotune.values.errors import InputError, KernelError
from tiletune.autotune.values.evidence import USUAL_TIMEOUT_S
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device, Environment, Trial
from tiletune.autotune.values.work import InputsKey, LoadedKernel, PreparerCalls
from tiletune.autotune.workers.compilers import Compilers
from tiletune.autotune.workers.device_worker import DeviceWorker
from tiletune.autotune.workers.process import ForkServer, P, R, WorkerLostError

_MOST_INTERPRETERS = 4
_MOST_COMPILERS = 64


class WorkerPool:
    """Returns at once, while torch and Triton are imported in the background."""

    def __init__(self, timeout_s: float | None = None) -> None:
        if timeout_s is not None and not timeout_s > 0:
            raise InputError(f"--timeout must be a positive number of seconds, not {timeout_s}")
        self.timeout_s = timeout_s or USUAL_TIMEOUT_S
        self._server = ForkServer()
        self._cores = len(os.sched_getaffinity(0))
        self.compilers = Compilers(self._server, min(max(self._cores - 1, 1), _MOST_COMPILERS))
        self._users: Counter[DeviceWorker] = Counter()
        self._lock = threading.Lock()
        self._loaded: dict[str, LoadedKernel] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.compilers.cancel()
        self._server.close()

    @functools.cached_property
    def workers(self) -> list[DeviceWorker]:
        """One for each visible GPU or, with none, a few interpreters."""
        count = self._server.gpus or min(self._cores, _MOST_INTERPRETERS)
        with ThreadPoolExecutor(count) as threads:
            return list(threads.map(lambda index: DeviceWorker(self._server, index), range(count)))

    @property
    def devices(self) -> list[Device]:
        return list(dict.fromkeys(worker.device for worker in self.workers))

    @property
    def environment(self) -> Environment:
        return self.workers[0].environment

    def load(self, target: str) -> LoadedKernel:
        if target not in self._loaded:
            self._loaded[target] = self.prepare(PreparerCalls.describe, target)
        return self._loaded[target]

    def load_everywhere(self, target: str) -> LoadedKernel:
        """For a kernel that is slow to import: all the workers do so at once, and not one after the other."""
        if not self.devices[0].simulated:
            self.compilers.preload(target)
        threads = ThreadPoolExecutor(len(self.workers))
        for worker in self.workers:  # a failure shows again in `load`
            threads.submit(worker.preload, target)
        threads.shutdown(wait=False)
        return self.load(target)

    def load_all(self, place: str) -> list[LoadedKernel]:
        """Every kernel that a file or module declares."""
        return [self.load(target) for target in self.prepare(PreparerCalls.targets_in, place)]

    def prepare(
        self,
        method: Callable[Concatenate[PreparerCalls, str, P], R],
        target: str,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        try:
            return self.compilers.call(method, target, *args, **kwargs)
        except WorkerLostError as lost:
            raise KernelError(f"{target} could not be loaded: {lost}") from None

    @contextlib.contextmanager
    def worker(self, device: Device) -> Iterator[DeviceWorker]:
        """The least busy card of that model. Its users take turns, a trial at a time."""
        with self._lock:
            worker = min(
                (worker for worker in self.workers if worker.device == device), key=self._users.__getitem__
            )
            self._users[worker] += 1
        try:
            yield worker
        finally:
            with self._lock:
                self._users[worker] -= 1

    def compiled(
        self, worker: DeviceWorker, inputs_key: InputsKey, configs: Sequence[Config], timeout_s: float
    ) -> Iterator[Config | Trial]:
        """Compiles on all cores. Yields each configuration when it is ready, or the trial of its failure."""
        waiting = {
            config: [self.compilers.submit(inputs_key.target, job, timeout_s) for job in jobs]
            for config, jobs in zip(configs, worker.compile_jobs(inputs_key, configs, timeout_s), strict=True)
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

    def check(
        self, worker: DeviceWorker, inputs_key: InputsKey, configs: Sequence[Config], timeout_s: float
    ) -> list[Trial]:
        """Compiles and checks each configuration. The trials come in the order given."""
        compiled = self.compiled(worker, inputs_key, configs, timeout_s)
        trials = (worker.trial(inputs_key, c, timeout_s) if isinstance(c, Config) else c for c in compiled)
        by_config = {trial.config: trial for trial in trials}
        return [by_config[config] for config in configs]

    def check_elsewhere(
        self, worker: DeviceWorker, inputs_key: InputsKey, trial: Trial, timeout_s: float
    ) -> Trial:
        """`trial`, unless it fails on one of the other shapes that its kernel wants a winner checked on."""
        shapes = (
            self.prepare(PreparerCalls.other_shapes, inputs_key.target, inputs_key.shape) if trial.ok else []
        )

        def check(shape: Shape) -> Trial:
            there = replace(inputs_key, shape=shape)
            (seen,) = self.check(worker, there, [trial.config], timeout_s)
            worker.release(there)
            change = Shape(item for item in shape.items() if item not in inputs_key.shape.items())
            return replace(seen, phase=trial.phase, detail=f"with {change}: {seen.detail}")

        with ThreadPoolExecutor() as threads:  # so that their compiles overlap
            return next((seen for seen in threads.map(check, shapes) if not seen.ok), trial)

    def interrupt(self) -> None:
        """Calls off what the workers are doing. The pool can be used again, and imports kernels afresh."""
        self.compilers.cancel()
        self._loaded.clear()
        workers = vars(self).get("workers", ())
        for worker in workers:
            worker.versions.clear()
        for process in (*self.compilers.processes, *(worker.process for worker in workers)):
            with contextlib.suppress(OSError):  # it has just ended by itself
                process.abandon()
