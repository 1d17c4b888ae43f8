"""One device, and the worker that measures on it."""

import contextlib
import dataclasses
import fcntl
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Concatenate

from tiletune.autotune.values.errors import KernelError, TiletuneError
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Device, Environment, Limits, Status, Trial
from tiletune.autotune.values.work import InputsKey, MeasurerCalls, Race
from tiletune.autotune.workers.process import (
    SETUP_TIMEOUT_S,
    ForkServer,
    P,
    R,
    WorkerLostError,
    WorkerProcess,
)


class DeviceWorker:
    device: Device
    environment: Environment

    def __init__(self, server: ForkServer, index: int) -> None:
        self.process = WorkerProcess[MeasurerCalls](server, index)
        self.versions: dict[str, str] = {}
        self._lock = threading.Lock()
        try:
            self.device, self.environment, card = self.process.call(SETUP_TIMEOUT_S, MeasurerCalls.identify)
        except WorkerLostError as lost:
            raise TiletuneError(f"GPU {index} cannot be used: {lost}") from None
        self._card_lock = Path(tempfile.gettempdir(), f"tiletune-{card}.lock") if card else None

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """One measurement at a time on a card, among threads and among tiletune processes."""
        with self._lock, contextlib.ExitStack() as stack:
            if self._card_lock:
                # Linux refuses O_CREAT on another user's file in /tmp, and flock needs no write access.
                descriptor = os.open(
                    self._card_lock, os.O_RDONLY if self._card_lock.exists() else os.O_CREAT, 0o644
                )
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    def _call(
        self,
        timeout_s: float,
        method: Callable[Concatenate[MeasurerCalls, InputsKey, P], R],
        inputs_key: InputsKey,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        try:
            version = self.process.call(SETUP_TIMEOUT_S, MeasurerCalls.prepare, inputs_key)
        except WorkerLostError as lost:
            raise KernelError(f"`inputs` or `reference` failed for {inputs_key.shape}: {lost}") from None
        # A worker that replaces a lost one imports the kernel again, and must not measure other code.
        if self.versions.setdefault(inputs_key.target, version) != version:
            raise KernelError(f"{inputs_key.target} was changed during the run: start it again")
        return self.process.call(timeout_s, method, inputs_key, *args, **kwargs)

    def preload(self, target: str) -> None:
        with self._lock:
            self.process.call(SETUP_TIMEOUT_S, MeasurerCalls.load, target)

    def call_signature(self, inputs_key: InputsKey) -> str | None:
        with self._alone():
            return self._call(SETUP_TIMEOUT_S, MeasurerCalls.call_signature, inputs_key)

    def compile_jobs(
        self, inputs_key: InputsKey, configs: Sequence[Config], timeout_s: float
    ) -> list[list[bytes]]:
        if self.device.simulated:
            return [[] for _ in configs]
        with self._alone():
            try:
                return self._call(timeout_s, MeasurerCalls.compile_jobs, inputs_key, configs)
            except WorkerLostError:  # a launcher itself is at fault, and its trial will show which
                return [[] for _ in configs]

    def trial(
        self, inputs_key: InputsKey, config: Config, timeout_s: float, best_us: float | None = None
    ) -> Trial:
        with self._alone():
            used = self.process.trials > 0
            trial = self._attempt(inputs_key, config, timeout_s, best_us)
            if trial.status is Status.CRASHED and used:  # an earlier trial may have damaged the worker
                trial = self._attempt(inputs_key, config, timeout_s, best_us)
        return dataclasses.replace(trial, timeout_s=timeout_s)

    def _attempt(
        self, inputs_key: InputsKey, config: Config, timeout_s: float, best_us: float | None
    ) -> Trial:
        try:
            outcome = self._call(timeout_s, MeasurerCalls.trial, inputs_key, config, best_us)
        except WorkerLostError as lost:
            return Trial(config, lost.status, detail=str(lost))
        self.process.trials += 1
        if outcome.spoiled:
            self.process.stop()
        return outcome.trial

    def race(
        self,
        inputs_key: InputsKey,
        configs: Sequence[Config],
        timeout_s: float,
        peers: bool,
        thorough: bool = False,
    ) -> Race:
        with self._alone():
            return self._call(
                max(SETUP_TIMEOUT_S, timeout_s), MeasurerCalls.race, inputs_key, configs, peers, thorough
            )

    def release(self, inputs_key: InputsKey) -> None:
        with self._lock:
            self.process.call(SETUP_TIMEOUT_S, MeasurerCalls.release, inputs_key)

    def limits(self) -> Limits | None:
        with self._alone():
            return self.process.call(SETUP_TIMEOUT_S, MeasurerCalls.limits)
