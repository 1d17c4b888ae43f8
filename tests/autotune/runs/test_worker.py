"""Runs from end to end: real servers and workers, some of them killed halfway."""

import dataclasses
from collections import Counter
from pathlib import Path

import pytest

from support.cli import tiletune, tiletune_json
from support.databases import database_url  # noqa: F401
from support.served import SCALE
from support.servers import Program, Service, have_ended, refusal, until
from support.winners import A100, crown
from tiletune import Client
from tiletune.autotune.store import tables
from tiletune.autotune.store.store import Store

# While the file `gate` exists, the launcher waits at the size and block that it names, and says so.
KERNEL = """
import os, pathlib, time
import torch, tiletune

BROKEN = 0

def wait_at_gate(x, block):
    gate = pathlib.Path(__file__).with_name("gate")
    while os.path.exists(gate) and gate.read_text() in (f"{x.numel()} {block}", f"{x.numel()} any"):
        gate.with_name("waiting").touch()
        time.sleep(0.02)

@tiletune.tunable(
    space={"block": [1, 2, 3]},
    inputs=lambda device, n: (torch.randn(n, device=device),),
    reference=lambda x: x * 2,
    key=lambda x: {"n": x.numel()},
)
def scale(x, *, block):
    wait_at_gate(x, block)
    return x * (3 if block == BROKEN else 2)
"""
SHAPES = [{"n": n} for n in (100, 200, 300)]


@pytest.fixture(scope="module", autouse=True)
def _in_the_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        yield


class KernelFile:
    def __init__(self, folder):
        self.path, self._gate, self._waiting = folder / "my.py", folder / "gate", folder / "waiting"
        self.path.write_text(KERNEL)

    def close_gate(self, where):
        self._waiting.unlink(missing_ok=True)
        self._gate.write_text(where)

    def await_caller(self):
        until(self._waiting.exists, "a trial to reach the gate")

    def open_gate(self):
        self._gate.write_text("")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    return KernelFile(tmp_path_factory.mktemp("kernel"))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Store.open(tmp_path_factory.mktemp("runs") / "results.db") as opened:
        yield opened


@pytest.fixture(scope="module")
def service(store, kernel):
    with Service(store.url, "--load", kernel.path) as running:
        running.run(running.start(kind="tune", kernel="scale", shapes=SHAPES))
        yield running


def test_a_tuned_shape_is_served_and_tuning_it_again_measures_nothing(service, store):
    with Client(service.url) as client:
        run = client.wait(client.tune("scale", SHAPES[:1], strategy="exhaustive").id)
        assert (run.state, run.progress.done, run.progress.total) == ("done", 1, 1)
        assert (run.results[0]["measured"], run.results[0]["reused"]) == (0, 3)
        assert run.results[0]["best"]["config"] == client.best("scale", n=100).config
    assert tiletune_json("runs", run.id, "--db", store.url) == service.run(run.id)


def test_a_budget_bounds_a_run_of_a_built_in_kernel(service):
    run = service.run(service.start(kind="tune", kernel="fast_divmod", shapes=[{"n": 64}], budget=2))
    assert (run["state"], run["results"][0]["measured"]) == ("done", 2)


def test_the_web_process_holds_neither_torch_nor_triton(service):
    for path in ("/", "/v1/kernels", "/v1/best/scale?n=100", "/v1/best/gemm?m=1&n=8&k=8", "/openapi.json"):
        assert service.get(path).status_code in (200, 404)
    libraries = Path(f"/proc/{service.process.pid}/maps").read_text()
    assert "sqlite" in libraries or "pydantic" in libraries
    assert "libtorch" not in libraries and "libtriton" not in libraries


def test_a_validation_runs_the_winners_asked_for_and_stores_what_it_saw(service):
    run = service.run(service.start(kind="validate", kernel="scale", shapes=[{"n": 200}, {"n": 7}]))
    assert [(r["shape"]["n"], r["verdict"]) for r in run["results"]] == [(200, "same"), (7, "skipped")]
    assert [trial["phase"] for trial in service.trials(run=run["id"])] == ["validation"]


def test_a_winner_broken_by_an_edit_is_withdrawn_and_replaced(service, kernel):
    old = service.get("/v1/best/scale?n=300").json()["config"]
    kernel.path.write_text(KERNEL.replace("BROKEN = 0", f"BROKEN = {old['block']}  # the winner"))
    run = service.run(service.start(kind="validate", kernel="scale", shapes=[{"n": 300}], retune=True))
    kernel.path.write_text(KERNEL)
    (result,) = run["results"]
    assert result["verdict"] == "broken"
    assert service.get("/v1/best/scale?n=300").json()["config"] == result["replacement"] != old


def test_a_validation_cancelled_in_search_of_a_successor_leaves_its_verdict_and_the_next_goes_on(
    service, kernel
):
    (result,) = service.run(service.start(kind="validate", kernel="scale", shapes=SHAPES[:1]))["results"]
    old = result["config"]["block"]
    edited = KERNEL.replace("BROKEN = 0", f"BROKEN = {old}  # cancelled")
    kernel.path.write_text(edited.replace("    wait_at_gate(x,", "    block == BROKEN or wait_at_gate(x,"))
    kernel.close_gate("100 any")
    run = service.start(kind="validate", kernel="scale", shapes=SHAPES[:1])
    kernel.await_caller()
    service.post(f"/v1/runs/{run}/cancel")
    assert [result["verdict"] for result in service.run(run)["results"]] == ["broken"]
    kernel.open_gate()
    assert '<dt>Broken</dt><dd class="bad">1<' in service.get("/").text
    (row,) = service.get("/v1/stats/shapes?state=broken").json()["items"]
    assert (row["shape"], row["config"]) == ({"n": 100}, None)
    assert "No successor was found before the run ended" in service.get(f"/runs/{run}").text
    (result,) = service.run(service.start(kind="validate", kernel="scale", shapes=SHAPES[:1]))["results"]
    kernel.path.write_text(KERNEL)
    assert result["verdict"] == "broken"
    assert service.get("/v1/best/scale?n=100").json()["config"] == result["replacement"] != {"block": old}


def test_a_file_that_stops_importing_is_named_on_the_overview_and_by_a_run_that_waits(service, kernel):
    kernel.path.write_text("import a_lost_module")
    service.run(service.start(kind="validate", kernel="scale", shapes=SHAPES[1:2]))
    assert "1 unchecked" in service.get("/").text and "a_lost_module" in service.get("/").text
    (worker,) = service.children()
    worker.terminate()
    until(lambda: have_ended([worker]), "the worker to end")
    run = service.start(kind="validate", kernel="scale", shapes=SHAPES[1:2])
    service.run(run, lambda run: "a_lost_module" in run["waiting"])
    assert all("cannot start" in service.get(path).text for path in ("/", "/runs", f"/runs/{run}"))
    kernel.path.write_text(KERNEL)
    assert service.run(run)["results"][0]["verdict"] == "same"
    assert "a_lost_module" not in service.get("/").text


def test_a_stored_target_is_not_imported_unless_the_operator_loaded_it(service, store, tmp_path):
    (tmp_path / "other.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    other = dataclasses.replace(SCALE, name="other", target=f"{tmp_path / 'other.py'}:other")
    (here,) = store.devices()
    crown(store, other, {"n": 8}, {"block": 1}, device=here.device, environment=here.environment)
    (result,) = service.run(service.start(kind="validate", kernel="other"))["results"]
    assert (result["verdict"], "--load" in result["detail"]) == ("skipped", True)
    tuning = service.start(kind="tune", kernel="other", shapes=[{"n": 8}])
    assert "--load" in service.get(f"/v1/runs/{tuning}").json()["waiting"]
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize("wish", [{"device": A100.name}, {"triton": "1.0"}])
def test_a_run_that_no_worker_can_take_says_so_and_holds_up_no_other(service, wish):
    stuck = service.start(kind="validate", **wish)
    assert service.run(service.start(kind="validate", kernel="rope"))["state"] == "done"
    run = service.get(f"/v1/runs/{stuck}").json()
    assert run["state"] == "queued"
    assert f"not {next(iter(wish.values()))}" in run["waiting"]


def test_a_cancel_ends_a_trial_that_hangs_and_keeps_the_earlier_ones(service, kernel):
    kernel.close_gate("400 3")
    run = service.start(kind="tune", kernel="scale", shapes=[{"n": 400}], strategy="exhaustive")
    kernel.await_caller()
    assert service.post(f"/v1/runs/{run}/cancel").json()["cancelling"]
    assert service.run(run)["state"] == "cancelled"
    kernel.open_gate()
    trials = service.trials(run=run)
    assert {trial["status"] for trial in trials} == {"ok"}
    assert 3 not in [trial["config"]["block"] for trial in trials]


def test_a_shape_too_large_for_the_device_fails_its_run_alone(service):
    run = service.run(service.start(kind="tune", kernel="fast_divmod", shapes=[{"n": 2**36}]))
    assert (run["state"], "memory" in run["error"]) == ("failed", True)
    assert "already ended" in refusal(service.post(f"/v1/runs/{run['id']}/cancel"), 409)
    assert service.run(service.start(kind="validate", kernel="rope"))["state"] == "done"


def test_a_winner_whose_trial_was_stored_but_not_its_verdict_is_not_measured_again(service, store):
    run = service.run(service.start(kind="validate", kernel="scale", shapes=SHAPES[:2]))
    with store._database.writing() as connection:
        connection.execute(tables.validations.delete().filter_by(run_id=run["id"]))
        connection.execute(
            tables.runs.update().filter_by(id=run["id"]).values(state="running", lease_until=0)
        )
    assert service.run(run["id"])["results"] == run["results"]
    assert len(service.trials(run=run["id"])) == 2


def test_a_run_that_keeps_killing_its_workers_is_given_up(service, store):
    run = service.run(service.start(kind="validate", kernel="rope"))["id"]
    with store._database.writing() as connection:
        connection.execute(
            tables.runs.update().filter_by(id=run).values(state="running", lease_until=0, deaths=9)
        )
    assert "10 workers died" in service.run(run)["error"]


def test_a_file_that_cannot_be_loaded_stops_the_service_from_starting(tmp_path):
    done = tiletune("serve", "--port", 0, "--db", tmp_path / "db", "--load", tmp_path / "absent.py", status=2)
    assert "absent.py" in done.stderr


def test_a_validation_goes_on_when_serves_worker_is_killed_and_each_winner_is_judged_once(
    service, store, kernel
):
    kernel.close_gate("200 any")
    run = service.start(kind="validate", kernel="scale")
    kernel.await_caller()
    service.run(run, lambda run: run["progress"]["done"] >= 1)
    (worker,), family = service.children(), service.children(recursive=True)
    worker.kill()
    until(lambda: have_ended(family), "the worker's processes to end")
    kernel.open_gate()
    results = service.run(run)["results"]
    assert sorted((r["shape"]["n"], r["verdict"]) for r in results) == [(s["n"], "same") for s in SHAPES]
    assert sorted(trial["shape"]["n"] for trial in service.trials(run=run)) == [100, 200, 300]


def test_a_sweep_goes_on_after_the_service_is_killed_with_no_trial_lost_or_repeated(database_url, tmp_path):  # noqa: F811
    kernel = KernelFile(tmp_path)
    kernel.close_gate("200 3")
    with Service(database_url, "--load", kernel.path) as service:
        run = service.start(kind="tune", kernel="scale", shapes=SHAPES, strategy="exhaustive")
        kernel.await_caller()
        before, family = service.trials(run=run), service.children(recursive=True)
        service.process.kill()
        until(lambda: have_ended(family), "the worker to end with the service")
    kernel.open_gate()
    with (
        Program("worker", "--db", database_url, "--load", kernel.path),
        Service(database_url, "--no-worker") as service,
    ):
        assert service.run(run)["state"] == "done"
        after = service.trials(run=run)
    assert before and all(trial in after for trial in before)
    screened = Counter((t["shape"]["n"], t["config"]["block"]) for t in after if t["phase"] == "screen")
    assert screened == Counter((shape["n"], block) for shape in SHAPES for block in (1, 2, 3))
    assert {trial["status"] for trial in after} == {"ok"}
