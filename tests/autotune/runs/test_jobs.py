from unittest import mock

from support.made_up_workers import TARGET, MadeUpWorkers, knobs_kernel
from tiletune.autotune.runs.jobs import ClaimedRun
from tiletune.autotune.runs.request import RunRequest
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.session import ShapeRequest
from tiletune.autotune.sweep.tune import Options, tune
from tiletune.autotune.values.records import Status


def test_a_queued_validation_reports_a_shape_where_nothing_passed(tmp_path):
    kernel = knobs_kernel("v1", {"block": [1, 2]})
    pool = MadeUpWorkers(kernel, lambda version, n, config: 5.0 if n == 100 else Status.WRONG)
    loaded = pool.load(TARGET)
    with Store.open(tmp_path / "results.db") as store:
        tune(
            store,
            pool,
            [ShapeRequest(loaded, kernel.schema.parse({"n": n})) for n in (100, 200)],
            Options(),
            None,
        )
        permitted = mock.Mock(load=lambda pool, name: loaded)
        run = ClaimedRun(store, pool, permitted, store.begin_run("validate", {}), RunRequest("validate"))
        results = run.carry_out(mock.Mock())
    assert [(result["shape"]["n"], result["verdict"]) for result in results] == [
        (100, "same"),
        (200, "broken"),
    ]
    assert results[1]["detail"].startswith("nothing passed: block=")
