"""A winner that was withdrawn shows as broken, wherever the run that withdrew it was stopped."""

import contextlib
import itertools

import pytest

from support.made_up_workers import TARGET, MadeUpWorkers, knobs_kernel
from tiletune.autotune.store.stats import summaries
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.progress import Cancelled
from tiletune.autotune.sweep.session import ShapeRequest
from tiletune.autotune.sweep.tune import Options, tune
from tiletune.autotune.sweep.validate import validate
from tiletune.autotune.values.errors import KernelError
from tiletune.autotune.values.records import Status


@pytest.mark.parametrize("stop", [Cancelled(), KernelError("its file is gone")], ids=["cancel", "fault"])
@pytest.mark.parametrize("kind", ["tune", "validate", "retune"])
def test_the_verdict_is_stored_with_the_withdrawal(tmp_path, kind, stop):
    for last_launch in itertools.count(1):
        with Store.open(tmp_path / f"{last_launch}.db") as store:
            launches = break_and_stop(store, kind, stop, last_launch)
            (row,) = summaries.select(store.stats.summaries().groups())
            if launches <= last_launch:
                break
            assert row.state == "broken", last_launch
    assert last_launch > 2 and row.config == {"block": 2}


def break_and_stop(store, kind, stop, last_launch):
    """Tunes, breaks the winner, and runs until that launch. Gives the launches asked for since."""
    workers = MadeUpWorkers(knobs_kernel("v1", {"block": [1, 2, 3]}), lambda _, n, c: float(c["block"]))
    kernel, launches = workers.load(TARGET), []
    requests = [ShapeRequest(kernel, kernel.schema.parse({"n": 8}))]
    (tuned,) = tune(store, workers, requests, Options(), None)

    def outcome(version, n, config):
        launches.append(config)
        if len(launches) > last_launch:
            raise stop
        return Status.WRONG if config["block"] == 1 else float(config["block"])

    workers.outcome, run = outcome, store.begin_run(kind, {})
    with contextlib.suppress(type(stop)):
        if kind == "tune":
            tune(store, workers, requests, Options(), run)
        else:
            validate(store, workers, [tuned.best.winner], run, workers.load, retune=kind == "retune")
    return len(launches)
