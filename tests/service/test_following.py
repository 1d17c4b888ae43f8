"""A served file is copied, replaced, or put where nothing can be written."""

import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from fastapi.testclient import TestClient

from support.cli import ROOT, environment
from support.results import one_in_each_state
from support.served import SCALE, tune_scale
from support.servers import Service, refusal, until
from support.winners import H100, crown, withdraw
from tiletune.autotune.exchange.document import to_text
from tiletune.autotune.exchange.loading import read_export
from tiletune.autotune.store.connections import stamp_of
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.runs import WorkerRecord
from tiletune.service.app import create_app

OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def rename_over(source, target):
    shutil.copy(source, target.with_name("arriving"))
    target.with_name("arriving").replace(target)


def rest(path):
    until(lambda: stamp_of(path.with_name(f"{path.name}-wal")) is None, "an empty log", 10)


def block(http, n=1024):
    return http.get(f"/v1/best/scale?n={n}&device={H100.name}").json().get("config", {}).get("block")


@pytest.fixture
def path(tmp_path):
    with Store.open(tmp_path / "results.db") as store:
        tune_scale(store)
    return tmp_path / "results.db"


def fork_of(path, more_shapes):
    """A copy in which n=1024 has lost its winner, and whose revision has moved on."""
    with Store.open(shutil.copy(path, path.with_name("fork.db"))) as store:
        withdraw(store, store.evidence()[0].winners[0].study, {"block": 2})
        for n in range(more_shapes):
            crown(store, SCALE, {"n": 10**6 + n}, {"block": 1})
    return path.with_name("fork.db")


@pytest.mark.parametrize("put", [rename_over, shutil.copyfile])
@pytest.mark.parametrize(("ours", "theirs"), [(0, 0), (1, 0), (1, 60), (60, 0)])
def test_the_service_follows_a_file_that_is_replaced(path, put, ours, theirs):
    fork = fork_of(path, theirs)
    with Store.open(path) as store:
        http = TestClient(create_app(store), "http://localhost")
        for n in range(ours):
            crown(store, SCALE, {"n": n + 1, "dtype": "f32"}, {"block": 3})
        rest(path)
        assert block(http) == 2 and http.get("/v1/winners").is_success and http.get("/metrics").is_success
        put(fork, path)
        assert block(http) == 4
        with Store.open(fork, read_only=True) as meant:
            assert http.get("/v1/winners").text == "".join(to_text(meant.snapshot()))
        assert f'kernel="scale",state="tuned"}} {1 + theirs}.0' in http.get("/metrics").text
        crown(store, SCALE, {"n": 1, "dtype": "f32"}, {"block": 5})
    with Store.open(path, read_only=True) as store:
        assert store.evidence()[-1].shape == {"n": 1, "dtype": "f32"}


def test_a_file_that_is_replaced_under_a_beating_worker_and_busy_readers_stays_sound(path):
    forks = {
        4: shutil.copy(fork_of(path, 60), path.with_name("large.db")),
        2: shutil.copy(path, path.with_name("small.db")),
    }
    ended, statuses = threading.Event(), set()
    with Service(path, "--no-worker") as service, Store.open(path) as worker:

        def read():
            while not ended.is_set():
                statuses.add(service.get("/v1/trials?limit=1000").status_code)

        readers = [threading.Thread(target=read) for _ in range(3)]
        for reader in readers:
            reader.start()
        try:
            for wanted, fork in [*forks.items()] * 2:
                worker.queue.announce(WorkerRecord("me", [H100.name], "3.6.0", []))
                rest(path)
                rename_over(fork, path)
                assert block(service) == wanted
        finally:
            ended.set()
            for reader in readers:
                reader.join()
    assert statuses == {200}
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_file_that_is_overwritten_by_a_larger_one_while_another_process_holds_it_is_no_error(path):
    fork = fork_of(path, 60)
    poll = (
        "import sys, time; from tiletune.autotune.store.store import Store; store = Store.open(sys.argv[1])\n"
        "store.revision(); print(flush=True); time.sleep(60)"
    )
    with Store.open(path) as store:
        http = TestClient(create_app(store), "http://localhost")
        with subprocess.Popen(
            [sys.executable, "-c", poll, path], stdout=subprocess.PIPE, env=environment()
        ) as other:
            try:
                other.stdout.readline()
                shutil.copyfile(fork, path)
                assert block(http) == 4
            finally:
                other.kill()


def test_readers_get_their_answers_again_as_soon_as_a_copy_over_the_file_has_ended(path):
    forks = {4: fork_of(path, 60), 2: shutil.copy(path, path.with_name("small.db"))}
    ended, statuses = threading.Event(), set()
    with Store.open(path) as store, Store.open(path) as other:
        http, busy = (TestClient(create_app(each), "http://localhost") for each in (store, other))

        def read():
            while not ended.is_set():
                statuses.add(busy.get("/v1/trials?limit=1000").status_code)

        reader = threading.Thread(target=read)
        reader.start()
        try:
            for wanted, fork in [*forks.items()] * 2:
                subprocess.run(["cp", fork, path], check=True)
                assert (block(http), block(busy)) == (wanted, wanted)
        finally:
            ended.set()
            reader.join()
    assert statuses <= {200, 503}


def test_a_replacement_from_the_last_release_is_migrated_and_one_that_is_not_ours_is_refused(path):
    with Store.open(path) as store:
        http = TestClient(create_app(store), "http://localhost")
        assert block(http) == 2
        with closing(sqlite3.connect(path.with_name("foreign.db"))) as foreign:
            foreign.execute("CREATE TABLE notes (text)")
        rename_over(path.with_name("foreign.db"), path)
        assert "not a tiletune database" in refusal(http.get("/v1/kernels"), 503)
        rename_over(ROOT / "tests/fixtures/0.1.0/results.db", path)
        assert http.get("/v1/best/scale?n=384").json()["config"] == {"block": 128}
        assert len(list(path.parent.glob("results.db.0003-*.bak"))) == 1


def test_the_service_follows_an_export_that_is_replaced(path):
    export = path.with_name("winners.json")

    def write(database):
        with Store.open(database) as store:
            export.write_text("".join(to_text(store.snapshot())))

    write(path)
    with Service(export) as service:
        export.write_text("{ cut short")
        service.says("the earlier winners are still served")
        assert block(service) == 2
        write(fork_of(path, 0))
        until(lambda: block(service) == 4, limit_s=30)


def test_an_idle_file_holds_its_data_while_a_service_reads_it(tmp_path):
    def copied():
        with Store.open(shutil.copy(tmp_path / "a.db", tmp_path / "copy.db"), read_only=True) as copy:
            return len(copy.evidence())

    with Service(tmp_path / "a.db", "--no-worker") as service:
        assert service.get("/healthz").is_success and copied() == 0
        with Store.open(tmp_path / "a.db") as store:
            tune_scale(store)
            until(lambda: service.get("/healthz") and copied() == 2, limit_s=10)
            crown(store, SCALE, {"n": 1}, {"block": 1})
        assert copied() == 3


def test_metrics_count_the_winners_in_each_state(tmp_path):
    with Store.open(tmp_path / "a.db") as store:
        one_in_each_state(store)
        text = TestClient(create_app(store), "http://localhost").get("/metrics").text
    for state, count in {"tuned": 4, "stale": 1, "slower": 1, "broken": 1}.items():
        assert f'tiletune_winners{{device="{H100.name}",kernel="matmul",state="{state}"}} {count}.0' in text


ON_A_SMALL_DISK = """
import shutil, subprocess, sys
from pathlib import Path
from support.cli import tiletune_json
from support.servers import Service, until

hardship, source, disk = sys.argv[1], *map(Path, sys.argv[2:])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", disk], check=True)
for file in source.iterdir():
    shutil.copy(file, disk)

def worsen():
    if hardship == "read-only":
        subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    else:
        subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=4k"], capture_output=True)

def check(service):
    assert service.get("/v1/best/scale?n=384").json()["config"] == {"block": 128}
    assert all(service.get(page).status_code == 200 for page in ("/", "/healthz", "/metrics", "/v1/winners"))
    assert service.post("/v1/runs", json={"kind": "validate"}).status_code in (409, 503)

if hardship == "filling":
    with Service(disk / "results.db", "--no-worker") as service:
        until(lambda: not (disk / "results.db-shm").exists(), limit_s=10)
        worsen()
        check(service)
        (disk / "filler").unlink()
        service.start(kind="validate")
else:
    worsen()
    assert tiletune_json("export", source / "out.json", "--db", disk / "results.db")["winners"] == 2
    with Service(disk / "results.db") as service:
        service.says("No runs are taken")
        check(service)
"""


@pytest.mark.parametrize(
    ("hardship", "state"),
    [
        ("full", "released"),
        ("full", "logged"),
        ("filling", "released"),
        ("read-only", "released"),
        ("read-only", "logged"),
    ],
)
def test_a_database_that_cannot_be_written_is_still_exported_and_served(tmp_path, hardship, state):
    if not shutil.which("unshare") or subprocess.run([*OWN_MOUNTS, "true"], capture_output=True).returncode:
        pytest.skip("needs permission to make namespaces with `unshare`")
    source, disk, released = tmp_path / "source", tmp_path / "disk", ROOT / "tests/fixtures/0.1.0/results.db"
    source.mkdir(), disk.mkdir()
    if state == "released":
        shutil.copy(released, source)
    else:  # as a killed writer leaves it: every winner is in the log alone
        with Store.open(tmp_path / "results.db") as store, store._database.reading() as connection:
            connection.exec_driver_sql("SELECT * FROM counter").all()
            store.merge(read_export(released.with_name("export.json")))
            subprocess.run(["cp", store.name, f"{store.name}-wal", source], check=True)
    command = [*OWN_MOUNTS, sys.executable, "-c", ON_A_SMALL_DISK, hardship, source, disk]
    done = subprocess.run(command, cwd=ROOT / "tests", env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
