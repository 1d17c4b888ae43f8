"""One shape on one card: the steps that tuning, validating and benchmarking share."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tiletune.autotune.store.store import Store
from tiletune.autotune.values import evidence
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device, Phase, Study, Trial, Workload
from tiletune.autotune.values.work import Loaded, Problem, Race
from tiletune.autotune.workers.lane import Lane
from tiletune.autotune.workers.process import WorkerLostError
from tiletune.autotune.workers.rig import Rig


@dataclass(frozen=True)
class Request:
    """A shape to work on. `name` is what its suite calls it."""

    kernel: Loaded
    shape: Shape
    name: str | None = None


@dataclass(frozen=True)
class Station:
    store: Store
    rig: Rig
    lane: Lane
    request: Request
    run: int | None

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, store: Store, rig: Rig, device: Device, request: Request, run: int | None
    ) -> Iterator["Station"]:
        with rig.lane(device) as lane:
            yield cls(store, rig, lane, request, run)

    @property
    def study(self) -> Study:
        kernel = self.request.kernel
        return Study(
            kernel.schema.name, kernel.version, self.request.shape, self.lane.device, self.lane.environment
        )

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of measure.preparer.Preparer, for this kernel and shape."""
        return self.rig.prepare(method, self.request.kernel.schema.target, self.request.shape, *arguments)

    @contextlib.contextmanager
    def inputs(self, seed: int) -> Iterator[Problem]:
        """Makes inputs and opens the study, so that a declaration that fails stores nothing."""
        problem = Problem(self.request.kernel.schema.target, self.request.shape, seed)
        signature = self.lane.call_signature(problem)
        workload: Workload = self.ask("workload")
        self.store.save_kernel(self.request.kernel.schema, self.request.kernel.version)
        self.store.note_device(self.lane.device, self.lane.environment)
        self.store.open_study(
            self.study, dataclasses.replace(workload, name=self.request.name, call_signature=signature)
        )
        yield problem
        self.lane.release(problem)

    def record(self, trials: Sequence[Trial]) -> None:
        self.store.record(self.study, trials, self.run)

    def check(
        self, problem: Problem, configs: Sequence[Config], phase: Phase, timeout_s: float | None = None
    ) -> list[Trial]:
        """Compiles and checks each configuration, in the order given. Stores nothing."""
        limit_s = timeout_s or self.rig.timeout_s
        compiled = self.rig.compiled(self.lane, problem, configs, limit_s)
        trials = (self.lane.trial(problem, c, limit_s) if isinstance(c, Config) else c for c in compiled)
        by_config = {trial.config: dataclasses.replace(trial, phase=phase) for trial in trials}
        return [by_config[config] for config in configs]

    def check_winner(self, problem: Problem, config: Config, phase: Phase, tuned: Trial) -> Trial:
        """One that runs out of a short limit gets the full one, so that only a hang counts against it."""
        (trial,) = self.check(problem, [config], phase)
        needed_s = max(tuned.timeout_s or 0.0, evidence.USUAL_TIMEOUT_S)
        if evidence.is_cut_short(trial, needed_s):
            (trial,) = self.check(problem, [config], phase, needed_s)
        return trial

    def race(
        self, problem: Problem, checked: Sequence[Trial], thorough: bool = False
    ) -> tuple[list[Trial], Race]:
        """Times the trials that passed against each other and the baselines, and gives them those figures."""
        passed = [trial.config for trial in checked if trial.ok]
        if not passed:
            return list(checked), Race({})
        try:
            race = self.lane.race(problem, passed, self.rig.timeout_s, peers=True, thorough=thorough)
        except WorkerLostError:  # a baseline or a configuration fails now and then: find out which
            return [self._race_alone(problem, trial) if trial.ok else trial for trial in checked], Race({})
        return [_timed(trial, race) if trial.ok else trial for trial in checked], race

    def _race_alone(self, problem: Problem, trial: Trial) -> Trial:
        try:
            return _timed(trial, self.lane.race(problem, [trial.config], self.rig.timeout_s, peers=False))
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
