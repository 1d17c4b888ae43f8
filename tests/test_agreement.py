"""After any edits, reverts, tunes, validations, exports and imports, all readers give one sound answer."""

import contextlib
import json
import os
import random
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
from fastapi.testclient import TestClient

import tiletune
from support.databases import database_url, store  # noqa: F401
from support.made_up_workers import TARGET, MadeUpWorkers, knobs_kernel
from tiletune.autotune.declare import runtime
from tiletune.autotune.exchange.document import to_text
from tiletune.autotune.exchange.loading import read_export
from tiletune.autotune.lookup import memo, resolver, sources
from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.session import ShapeRequest
from tiletune.autotune.sweep.subjects import winners_to_check
from tiletune.autotune.sweep.tune import Options, tune
from tiletune.autotune.sweep.validate import validate
from tiletune.autotune.values.errors import NothingPassedError
from tiletune.autotune.values.evidence import may_be_same, qualifies
from tiletune.autotune.values.records import Status
from tiletune.service.app import create_app

SEEDS = int(os.environ.get("TILETUNE_TEST_SEEDS", 3))
SIZES = (100, 200, 300)
SPACES = {
    "first": {"block": [1, 2, 3]},
    "edited": {"block": [1, 2, 3]},
    "other values": {"block": [3, 4]},
    "one more knob": {"block": [1, 2, 3], "stages": [1, 2]},
}
FAULTS = (Status.WRONG, Status.CRASHED)


class Team:
    """Two machines with a database each, and one kernel that is being edited."""

    def __init__(self, stores, folder, seed):
        self.stores, self.folder, self.random = stores, folder, random.Random(seed)
        nearest = ["n"] if seed % 2 else None
        self.kernels = [knobs_kernel(version, space, nearest) for version, space in SPACES.items()]
        self.workers = MadeUpWorkers(self.kernels[0], self._outcome)
        self.environments = [self.workers.environment, replace(self.workers.environment, triton="9.9.0")]
        self._outcomes = {}

    def _outcome(self, *question):
        drawn = self.random.choice([*FAULTS, Status.UNFIT, *(self.random.uniform(5, 9) for _ in range(5))])
        return self._outcomes.setdefault(question, drawn)

    def edit(self, db):
        self.workers.kernel = self.random.choice(self.kernels)

    def edit_what_the_version_cannot_see(self, db):
        self._outcomes.clear()

    def change_triton(self, db):
        self.workers.environment = self.random.choice(self.environments)
        self._outcomes.clear()

    def tune(self, db):
        kernel = self.workers.load(TARGET)
        request = ShapeRequest(kernel, kernel.schema.parse({"n": self.random.choice(SIZES)}))
        options = Options(self.random.choice([None, 2]), "random", retry_failed=self.random.random() < 0.2)
        (result,) = tune(db, self.workers, [request], options, None)
        if result.best:
            assert isinstance(self._outcome(kernel.version, request.shape["n"], result.best.config), float)

    def validate(self, db):
        winners = winners_to_check(WinnerLookup(db), self.workers, self.workers.load)
        validate(db, self.workers, winners, None, self.workers.load)

    def send(self, db):
        (other,) = (each for each in self.stores if each is not db)
        other.merge(read_export(self.export(db, everything=self.random.random() < 0.3)))

    def export(self, db, everything=False):
        file = self.folder / "export.json"
        file.write_text("".join(to_text(db.snapshot(everything=everything))))
        return file

    def step(self):
        """Does something to one of the databases, and gives that one."""
        db = self.random.choice(self.stores)
        usual = [self.edit, self.tune, self.tune, self.tune, self.validate, self.send]
        self.random.choice([*usual, *usual, self.edit_what_the_version_cannot_see, self.change_triton])(db)
        return db

    @contextlib.contextmanager
    def program(self, source):
        with (
            mock.patch.object(runtime, "environment", lambda: self.workers.environment),
            mock.patch.object(resolver, "_resolver", resolver.Resolver()),
            warnings.catch_warnings(action="ignore"),
        ):
            tiletune.preload(source)
            yield
        memo.forget_all()

    def calls(self, source):
        """For each size, what a call runs and why; None where it refuses to run."""
        found = {}
        with self.program(source):
            for n in SIZES:
                with contextlib.suppress(NothingPassedError):
                    found[n] = tiletune.explain(self.workers.kernel, torch.ones(n))
                    assert self.workers.kernel(torch.ones(n)) == found[n].config
        return {n: found.get(n) for n in SIZES}


def failing(db, workers, n, statuses):
    """Worked out from the bare trials: what has failed under this version, and has not passed since."""
    history = db.history("knobs", workers.kernel.schema.parse({"n": n}), workers.device)
    found = set()
    for study, trial in history:
        if study.version == workers.kernel.version and trial.status in statuses:
            found.add(trial.config)
        elif study.version == workers.kernel.version and qualifies(trial):
            found.discard(trial.config)
    return found


def check(team, db, service):
    workers = team.workers
    db.save_kernel(workers.load(TARGET).schema, workers.kernel.version)
    db.note_device(workers.device, workers.environment)
    export = team.export(db)
    calls = team.calls(db.url)
    assert team.calls(export) == calls
    with db._database.reading() as connection:
        rows = connection.exec_driver_sql("SELECT shape, config FROM v_shapes WHERE config IS NOT NULL")
        viewed = {json.loads(shape)["n"]: json.loads(config) for shape, config in rows}
    lookups = [sources.named(source).read(5.0) for source in (db.url, export)]
    for n, call in calls.items():
        best, exported = (lookup.find("knobs", {"n": n}).answer for lookup in lookups)
        assert best == exported == (call and call.answer)
        response = service.get("/v1/best/knobs", params={"n": n})
        assert response.json().get("config") == (best and best.config)
        assert viewed.get(n) == (best.config if best and best.match == "exact" else None)
        assert call is None or call.config not in failing(db, workers, n, FAULTS)
        assert call or failing(db, workers, n, FAULTS)
        if best:
            failures = failing(db, workers, n, (*FAULTS, Status.UNFIT))
            assert not any(may_be_same(best.config, config) for config in failures)
            was_checked = best.match == "exact" and best.winner.study.version == workers.kernel.version
            assert was_checked or workers.kernel.schema.nearest


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_call_best_the_service_an_export_and_the_views_agree(store, tmp_path, seed):  # noqa: F811
    with Store.open(tmp_path / "other.db") as other:
        team = Team([store, other], tmp_path, seed)
        services = {each: TestClient(create_app(each), "http://localhost") for each in team.stores}
        for _ in range(50):
            changed = team.step()
            check(team, changed, services[changed])
