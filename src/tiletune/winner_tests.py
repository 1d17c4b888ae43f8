"""The tests that the pytest plugin collects: is each stored winner still right, with today's code?"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from tiletune.autotune.exchange.browsing import browse
from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.sweep.subjects import (
    excuse_for,
    is_set_aside,
    load_named,
    shapes_where_nothing_passed,
    winners_to_check,
)
from tiletune.autotune.values.catalog import installed_targets
from tiletune.autotune.values.errors import InputError, TiletuneError
from tiletune.autotune.values.evidence import USUAL_TIMEOUT_S, Failure, is_fault
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Study, Trial, Winner
from tiletune.autotune.values.work import InputsKey, LoadedKernel, PreparerCalls
from tiletune.autotune.workers.pool import WorkerPool

_SEED = 2  # tuning used 0 and 1


class StoredWinners(pytest.Collector):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            self.pool = WorkerPool()
            self.config.add_cleanup(self.pool.close)
            places = self.config.option.tiletune_load
            self._named = {k.schema.name: k for place in places for k in self.pool.load_all(place)}
            with browse(self.config.option.tiletune_db) as store:
                self._lookup, database = WinnerLookup(store), store.name
                winners = winners_to_check(self._lookup, self.pool, self.load)
                all_wrong = shapes_where_nothing_passed(self._lookup, self.pool, self.load)
        except TiletuneError as error:
            raise self.CollectError(str(error)) from None
        if not any(excuse_for(winner, self.pool) is None for winner in winners):
            raise self.CollectError(f"{database} has no winner that can be run here: run `tiletune tune`")
        self.tuned = {(winner.study.kernel, winner.study.version) for winner in winners}
        for winner in winners:
            yield WinnerTest.from_parent(self, name=_name(winner.study, winner.workload.name), winner=winner)
        for failure in all_wrong:
            name = _name(failure.study, failure.workload.name)
            yield NothingPassedTest.from_parent(self, name=name, failure=failure)

    def load(self, name: str) -> LoadedKernel:
        if name in self._named:
            return self._named[name]
        schema = self._lookup.schema(name)
        if not schema.target and name not in installed_targets():
            raise InputError(f"no file is stored for {name}: give --tiletune-load FILE")
        return load_named(self.pool, schema)


def _name(study: Study, label: str | None) -> str:
    return f"{study.kernel}[{label or study.shape} on {study.device.name}]"


class _ShapeTest(pytest.Item):
    parent: StoredWinners

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return str(excinfo.value) if excinfo.errisinstance(TiletuneError) else super().repr_failure(excinfo)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class NothingPassedTest(_ShapeTest):
    def __init__(self, *, failure: Failure, **node: Any) -> None:
        super().__init__(**node)
        self._failure = failure

    def runtest(self) -> None:
        pytest.fail(f"nothing passed when it was tuned: {self._failure}", pytrace=False)


class WinnerTest(_ShapeTest):
    def __init__(self, *, winner: Winner, **node: Any) -> None:
        super().__init__(**node)
        self._winner = winner

    def runtest(self) -> None:
        winner, study = self._winner, self._winner.study
        if excuse := excuse_for(winner, self.parent.pool):
            pytest.skip(excuse)
        kernel = self.parent.load(study.kernel)
        try:
            inputs_key = InputsKey(kernel.schema.target, kernel.schema.parse(study.shape), _SEED)
        except InputError as error:
            if (study.kernel, kernel.version) in self.parent.tuned:
                pytest.skip(f"the kernel has been tuned with other fields since: {error}")
            raise
        if not (trial := self._check(inputs_key, winner.trial.config)).ok:
            pytest.fail(f"{trial.config} is now {trial.status}: {trial.detail}", pytrace=False)
        if is_set_aside(winner, kernel) and is_fault(trial := self._check(inputs_key, Config())):
            pytest.fail(
                "the kernel has changed, so calls lack its winner until `tiletune validate` is run, "
                f"and the default, {trial.config}, is {trial.status}: {trial.detail}",
                pytrace=False,
            )

    def _check(self, inputs_key: InputsKey, knobs: Config) -> Trial:
        pool, device = self.parent.pool, self._winner.study.device
        config = pool.prepare(PreparerCalls.complete, inputs_key.target, inputs_key.shape, device, knobs)
        limit_s = max(self._winner.trial.timeout_s or 0.0, USUAL_TIMEOUT_S)
        with pool.worker(device) as worker:
            (trial,) = pool.check(worker, inputs_key, [config], limit_s)
            trial = pool.check_elsewhere(worker, inputs_key, trial, limit_s)
            worker.release(inputs_key)
        return trial
