"""The tests that the pytest plugin collects: is each stored winner still right, with today's code?"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from tiletune.autotune.exchange.browsing import browse
from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.sweep.subjects import excuse_for, load_named, winners_to_check
from tiletune.autotune.values.errors import TiletuneError
from tiletune.autotune.values.evidence import USUAL_TIMEOUT_S
from tiletune.autotune.values.records import Winner
from tiletune.autotune.values.work import InputsKey, LoadedKernel, PreparerCalls
from tiletune.autotune.workers.pool import WorkerPool

_SEED = 2  # tuning used 0 and 1


class StoredWinners(pytest.Collector):
    def collect(self) -> Iterator["WinnerTest"]:
        try:
            self.pool = WorkerPool()
            self.config.add_cleanup(self.pool.close)
            places = self.config.option.tiletune_load
            self._named = {k.schema.name: k for place in places for k in self.pool.load_all(place)}
            with browse(self.config.option.tiletune_db) as store:
                self._lookup, database = WinnerLookup(store), store.name
                winners = winners_to_check(self._lookup, self.pool, self.load)
        except TiletuneError as error:
            raise self.CollectError(str(error)) from None
        if not any(excuse_for(winner, self.pool) is None for winner in winners):
            raise self.CollectError(f"{database} has no winner that can be run here: run `tiletune tune`")
        for winner in winners:
            study = winner.study
            name = f"{study.kernel}[{winner.workload.name or study.shape} on {study.device.name}]"
            yield WinnerTest.from_parent(self, name=name, winner=winner)

    def load(self, name: str) -> LoadedKernel:
        return self._named.get(name) or load_named(self.pool, self._lookup.schema(name))


class WinnerTest(pytest.Item):
    parent: StoredWinners

    def __init__(self, *, winner: Winner, **node: Any) -> None:
        super().__init__(**node)
        self._winner = winner

    def runtest(self) -> None:
        pool, study, tuned = self.parent.pool, self._winner.study, self._winner.trial
        if excuse := excuse_for(self._winner, pool):
            pytest.skip(excuse)
        schema = self.parent.load(study.kernel).schema
        inputs = InputsKey(schema.target, schema.parse(study.shape), _SEED)
        config = pool.prepare(PreparerCalls.complete, schema.target, inputs.shape, study.device, tuned.config)
        with pool.worker(study.device) as worker:
            limit_s = max(tuned.timeout_s or 0.0, USUAL_TIMEOUT_S)
            (trial,) = pool.check(worker, inputs, [config], limit_s)
            trial = pool.check_elsewhere(worker, inputs, trial, limit_s)
            worker.release(inputs)
        if not trial.ok:
            pytest.fail(f"{config} is now {trial.status}: {trial.detail}", pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return str(excinfo.value) if excinfo.errisinstance(TiletuneError) else super().repr_failure(excinfo)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
