"""Look-ups as a running program makes them, through kernels declared with `tunable`."""

import contextlib
import json
import multiprocessing
import socket
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import uvicorn

import tiletune
from support.cli import environment
from support.databases import postgres_url  # noqa: F401
from support.winners import H100, crown, exported, withdraw
from tiletune.autotune.declare import runtime
from tiletune.autotune.lookup import memo, recording, resolver
from tiletune.autotune.store.store import Store
from tiletune.autotune.suites import read
from tiletune.service.app import create_app

pytestmark = pytest.mark.filterwarnings("error:tiletune")
DECLARATION = {
    "space": {"block": [16, 32, 64]},
    "inputs": lambda device, n: (torch.ones(n, device=device),),
    "reference": lambda x: x,
}


@tiletune.tunable(**DECLARATION, key=lambda x: {"n": x.numel()}, name="keyed", nearest=["n"])
def block_of(x, *, block):
    return block


@tiletune.tunable(**DECLARATION)
def keyless(x, *, block):
    return block


@pytest.fixture(autouse=True)
def _a_new_program(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr(resolver, "_resolver", resolver.Resolver())
    monkeypatch.setattr(resolver, "REREAD_PAUSE_S", 0.0)
    monkeypatch.setattr(resolver, "CALL_WAIT_S", 0.5)
    memo.forget_all()
    yield
    memo.forget_all()


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TILETUNE_DB", str(tmp_path / "results.db"))
    return tmp_path / "results.db"


def tune(source, n, block, kernel=block_of, **changes):
    facts = {"device": runtime.describe(torch.device("cpu")), "environment": runtime.environment()}
    facts |= {"version": kernel.version, "signature": kernel.call_signature([torch.ones(n)], {})}
    with Store.open(source) as store:
        return crown(store, kernel.schema, {"n": n}, {"block": block}, **facts | changes)


def blocks(*sizes):
    return [block_of(torch.ones(n)) for n in sizes]


@contextlib.contextmanager
def serving(path):
    with Store.open(path) as store, socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(store), log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def test_a_call_uses_the_exact_winner_then_the_nearest_then_the_default():
    tune(None, 100, 64)
    assert blocks(100, 200, 10_000) == [64, 64, 16]
    explained = [tiletune.explain(block_of, torch.ones(n)) for n in (100, 200, 10_000)]
    assert [e.source for e in explained] == ["exact", "nearest", "default"]
    assert str(explained[1]) == "keyed: block=64 (nearest winner, tuned on n=100)"


def test_with_no_database_a_call_is_silent_creates_nothing_and_loads_no_sql(tmp_path):
    script = (
        "import sys, torch, tiletune\n"
        "kernel = tiletune.tunable(space={'b': [1]}, inputs=lambda d: (), reference=int)(lambda *, b: b)\n"
        "assert kernel() == 1 and 'sqlalchemy' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert not (tmp_path / "data").exists()


def test_a_kernel_with_no_key_is_matched_by_its_arguments(path):
    tune(path, 100, 64, keyless)
    calls = torch.ones(100), torch.ones(101), torch.ones(100, dtype=torch.float16)
    assert list(map(keyless, calls)) == [64, 16, 16]


def test_match_exact_leaves_out_nearest_and_stale_winners(path, monkeypatch):
    tune(path, 100, 64)
    tune(path, 1000, 32, version="an older one")
    tune(path, 10_000, 32, environment=replace(runtime.environment(), triton="3.0.0"))
    assert blocks(100, 101, 1000, 10_000) == [64, 64, 32, 32]
    assert [tiletune.explain(block_of, torch.ones(n)).answer.stale for n in (100, 1000)] == [False, True]
    monkeypatch.setenv("TILETUNE_MATCH", "exact")
    assert blocks(102, 100, 101, 1000, 10_000) == [16, 64, 16, 16, 16]


def test_a_bad_match_setting_is_an_error_every_time(monkeypatch):
    monkeypatch.setenv("TILETUNE_MATCH", "exactly")
    for attempt in (lambda: blocks(1), lambda: blocks(1), tiletune.preload):
        with pytest.raises(tiletune.InputError, match="TILETUNE_MATCH must be exact or nearest"):
            attempt()


def test_the_next_miss_notices_new_winners_and_withdrawals():
    assert blocks(100) == [16]
    study = tune(None, 100, 64)
    assert blocks(101, 100) == [64, 64]
    with Store.open() as store:
        withdraw(store, study, {"block": 64})
        assert blocks(102, 100) == [16, 16]


def test_after_preload_the_source_is_never_read_again(path):
    tune(path, 100, 64)
    assert blocks(100) == [64]
    tune(path, 100, 32)
    tiletune.preload()
    tune(path, 101, 16)
    assert blocks(101, 100) == [32, 32]
    path.write_bytes(b"gone")
    assert blocks(102) == [32]


def test_an_export_serves_as_the_database(path, tmp_path, monkeypatch):
    tune(path, 100, 64)
    with Store.open(path) as store:
        (tmp_path / "winners.json").write_text(json.dumps(exported(store)))
    monkeypatch.setenv("TILETUNE_DB", str(tmp_path / "winners.json"))
    assert blocks(100, 200) == [64, 64]


def test_postgresql_serves_as_the_database(postgres_url, monkeypatch):  # noqa: F811
    tune(postgres_url, 100, 64)
    monkeypatch.setenv("TILETUNE_DB", postgres_url)
    assert blocks(100, 200) == [64, 64]


def test_a_service_is_asked_once(path, monkeypatch):
    tune(path, 100, 64)
    monkeypatch.delenv("TILETUNE_DB")
    with serving(path) as url:
        monkeypatch.setenv("TILETUNE_URL", url)
        assert blocks(100) == [64]
        with pytest.raises(tiletune.TiletuneError, match="answered 404"):
            tiletune.preload(f"{url}/elsewhere")
    assert blocks(200) == [64]


@pytest.mark.parametrize("is_served", [False, True])
def test_a_call_reads_only_its_own_kernel_on_its_own_device(path, monkeypatch, is_served):
    tune(path, 100, 64)
    tune(path, 100, 32, keyless)
    tune(path, 100, 32, device=H100)
    with serving(path) as url:
        if is_served:
            monkeypatch.setenv("TILETUNE_URL", url)
        assert blocks(100) == [64]
        assert len(resolver._resolver._lookup.evidence()) == 1
        assert keyless(torch.ones(100)) == 32
        assert len(resolver._resolver._lookup.evidence()) == 2


@pytest.fixture(params=["missing", "damaged", "cut short", "locked", "bad URL", "down", "silent"])
def failing_source(request, path, monkeypatch):
    with contextlib.ExitStack() as stack:
        if request.param in ("damaged", "cut short"):
            path.write_text("no database" if request.param == "damaged" else '{"format": "tilet')
        elif request.param == "locked":
            tune(path, 100, 64)
            holder = stack.enter_context(contextlib.closing(sqlite3.connect(path, isolation_level=None)))
            holder.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        elif request.param == "bad URL":
            monkeypatch.setenv("TILETUNE_DB", "oracle://")
        elif request.param != "missing":
            port = stack.enter_context(socket.socket())
            port.bind(("127.0.0.1", 0))
            if request.param == "silent":
                port.listen()
            monkeypatch.setenv("TILETUNE_URL", f"http://me:secret@127.0.0.1:{port.getsockname()[1]}")
        yield


def test_a_failing_source_costs_one_warning_and_the_default_but_preload_raises(failing_source, monkeypatch):
    with pytest.warns(RuntimeWarning, match="going on without it") as warned:
        assert blocks(*range(90, 110)) == [16] * 20
    assert len(warned) == 1 and "secret" not in str(warned[0].message)
    monkeypatch.setattr(resolver, "PRELOAD_WAIT_S", 0.1)
    with pytest.raises(tiletune.TiletuneError):
        tiletune.preload()


def test_memory_is_bounded_however_many_shapes_go_by(monkeypatch):
    monkeypatch.setattr(memo, "MAX_ENTRIES", 10)
    blocks(*range(100))
    assert 0 < len(block_of._chosen) <= 10


def _in_children(count, function):
    children = [multiprocessing.get_context("fork").Process(target=function) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
        child.kill()
    assert [child.exitcode for child in children] == [0] * count


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_threads_and_forked_children_agree_while_they_look_up_at_once(path):
    tune(path, 1000, 64)
    with ThreadPoolExecutor(4) as threads:
        busy = [threads.submit(blocks, *range(start, 2000, 4)) for start in range(200, 204)]
        _in_children(3, lambda: sys.exit(blocks(3000) != [64]))
        assert {block for future in busy for block in future.result()} == {64}


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_record_notes_each_shape_with_no_exact_winner_once_across_processes(path, tmp_path, monkeypatch):
    tune(path, 5, 64)
    monkeypatch.setenv("TILETUNE_RECORD", str(suite := tmp_path / "seen.jsonl"))
    _in_children(4, lambda: blocks(*range(60)))
    entries = read.read_suite(suite)
    assert sorted(entry.fields["n"] for entry in entries) == [n for n in range(60) if n != 5]
    assert {entry.kernel for entry in entries} == {block_of.schema.target}


def test_record_adds_to_a_suite_until_it_reaches_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MAX_SHAPES", 3)
    monkeypatch.setenv("TILETUNE_RECORD", str(suite := tmp_path / "seen.jsonl"))
    suite.write_text('{"kernel": "mine.py:kernel", "n": 7}')
    with pytest.warns(RuntimeWarning, match="the limit for a recording"):
        blocks(1, 2, 3, 4)
    assert [entry.fields["n"] for entry in read.read_suite(suite)] == [7, 1, 2]


@pytest.mark.parametrize(
    "text", ["kernel,n\nmy.py:scale,5\n", "\r\nkernel;n\r\n", '{\n  "hidden_size": 8\n}\n']
)
def test_record_leaves_a_file_of_another_kind_as_it_is(tmp_path, monkeypatch, text):
    monkeypatch.setenv("TILETUNE_RECORD", str(file := tmp_path / "mine"))
    file.write_bytes(text.encode())
    with pytest.warns(RuntimeWarning, match="not a suite in JSON Lines"):
        assert blocks(1, 2) == [16, 16]
    assert file.read_bytes() == text.encode()


def test_what_cannot_be_recorded_costs_one_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("TILETUNE_RECORD", str(tmp_path / "no such folder" / "seen.jsonl"))
    with pytest.warns(RuntimeWarning) as warned:
        assert [keyless(torch.ones(n)) for n in (1, 2)] + blocks(1, 2) == [16] * 4
    assert ["needs key=" in str(w.message) for w in warned] == [True, False]
