"""One shape on one card: the steps that tuning, validating and benchmarking share."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tiletune.autotune.store.store import Store
from tiletune.autotune.values import evidence
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import (
    Device,
    Phase,
    Study,
    Trial,
    Validation,
    Verdict,
    Winner,
    Workload,
)
from tiletune.autotune.values.work import InputsKey, LoadedKernel, PreparerCalls, Race, SearchPlan
from tiletune.autotune.workers.device_worker import DeviceWorker
from tiletune.autotune.workers.pool import WorkerPool
from tiletune.autotune.workers.process import WorkerLostError


@dataclass(frozen=True)
class ShapeRequest:
    """A shape to work on. `name` is what its suite calls it."""

    kernel: LoadedKernel
    shape: Shape
    name: str | None = None


@dataclass(frozen=True)
class ShapeSession:
    store: Store
    pool: WorkerPool
    worker: DeviceWorker
    request: ShapeRequest
    run: int | None

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, store: Store, pool: WorkerPool, device: Device, request: ShapeRequest, run: int | None
    ) -> Iterator["ShapeSession"]:
        with pool.worker(device) as worker:
            yield cls(store, pool, worker, request, run)

    @property
    def study(self) -> Study:
        kernel = self.request.kernel
        return Study(
            kernel.schema.name,
            kernel.version,
            self.request.shape,
            self.worker.device,
            self.worker.environment,
        )

    @property
    def _target(self) -> str:
        return self.request.kernel.schema.target

    def plan(self, fixed: Mapping[str, Sequence[Any]], may_sample: bool) -> SearchPlan:
        return self.pool.prepare(
            PreparerCalls.plan, self._target, self.request.shape, self.worker.device, fixed, may_sample
        )

    def around(self, fixed: Mapping[str, Sequence[Any]], known: Sequence[Config]) -> list[Config]:
        return self.pool.prepare(PreparerCalls.around, self._target, self.request.shape, fixed, known)

    def refined(self, fixed: Mapping[str, Sequence[Any]], step: int, leader: Config) -> list[Config]:
        shape, device = self.request.shape, self.worker.device
        return self.pool.prepare(PreparerCalls.refined, self._target, shape, device, fixed, step, leader)

    def workload(self) -> Workload:
        return self.pool.prepare(PreparerCalls.workload, self._target, self.request.shape)

    def complete(self, config: Config) -> Config:
        """A stored configuration, as today's kernel would launch it."""
        shape, device = self.request.shape, self.worker.device
        return self.pool.prepare(PreparerCalls.complete, self._target, shape, device, config)

    @contextlib.contextmanager
    def inputs(self, seed: int) -> Iterator[InputsKey]:
        """Makes inputs and opens the study, so that a declaration that fails stores nothing."""
        inputs_key = InputsKey(self._target, self.request.shape, seed)
        signature = self.worker.call_signature(inputs_key)
        workload = self.workload()
        self.store.save_kernel(self.request.kernel.schema, self.request.kernel.version)
        self.store.note_device(self.worker.device, self.worker.environment)
        self.store.open_study(
            self.study, dataclasses.replace(workload, name=self.request.name, call_signature=signature)
        )
        yield inputs_key
        self.worker.release(inputs_key)

    def record(self, trials: Sequence[Trial]) -> None:
        self.store.record(self.study, trials, self.run)

    def record_broken(self, winner: Winner, failure: Trial) -> Validation:
        """Call it as soon as `failure` is stored: the run may be cut short before it has a successor."""
        detail = f"{failure.status}: {failure.detail}"
        verdict = Validation(winner, Verdict.BROKEN, detail, self.study, failure)
        self.store.record_validation(verdict, self.run)
        return verdict

    def check(
        self, inputs_key: InputsKey, configs: Sequence[Config], phase: Phase, timeout_s: float | None = None
    ) -> list[Trial]:
        """Compiles and checks each configuration, in the order given. Stores nothing."""
        trials = self.pool.check(self.worker, inputs_key, configs, timeout_s or self.pool.timeout_s)
        return [dataclasses.replace(trial, phase=phase) for trial in trials]

    def check_winner(self, inputs_key: InputsKey, config: Config, phase: Phase, tuned: Trial) -> Trial:
        """One that runs out of a short limit gets the full one, so that only a hang counts against it."""
        (trial,) = self.check(inputs_key, [config], phase)
        needed_s = max(tuned.timeout_s or 0.0, evidence.USUAL_TIMEOUT_S)
        if evidence.is_cut_short(trial, needed_s):
            (trial,) = self.check(inputs_key, [config], phase, needed_s)
        return self.check_elsewhere(inputs_key, trial, max(needed_s, self.pool.timeout_s))

    def check_elsewhere(self, inputs_key: InputsKey, trial: Trial, timeout_s: float | None = None) -> Trial:
        return self.pool.check_elsewhere(self.worker, inputs_key, trial, timeout_s or self.pool.timeout_s)

    def race(
        self, inputs_key: InputsKey, checked: Sequence[Trial], thorough: bool = False
    ) -> tuple[list[Trial], Race]:
        """Times the trials that passed against each other and the baselines, and gives them those figures."""
        passed = [trial.config for trial in checked if trial.ok]
        if not passed:
            return list(checked), Race({})
        try:
            race = self.worker.race(inputs_key, passed, self.pool.timeout_s, peers=True, thorough=thorough)
        except WorkerLostError:  # a baseline or a configuration fails now and then: find out which
            return [self._race_alone(inputs_key, trial) if trial.ok else trial for trial in checked], Race({})
        return [_timed(trial, race) if trial.ok else trial for trial in checked], race

    def _race_alone(self, inputs_key: InputsKey, trial: Trial) -> Trial:
        try:
            return _timed(
                trial, self.worker.race(inputs_key, [trial.config], self.pool.timeout_s, peers=False)
            )
        except WorkerLostError as lost:
            return Trial(trial.config, lost.status, trial.phase, detail=f"when run again and again: {lost}")


def _timed(trial: Trial, race: Race) -> Trial:
    return dataclasses.replace(
        trial,
        **dataclasses.asdict(race.configs[trial.config]),
        yardstick_us=race.yardstick_us,
        clock_mhz=race.clock_mhz,
        throttle=race.throttle,
    )
