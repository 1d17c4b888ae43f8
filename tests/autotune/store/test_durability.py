"""Many writers, sudden death and a full disk lose nothing."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa

from support.cli import ROOT, environment
from support.made_up import passed, study
from support.writers import SHARED_SHAPES, WRITERS
from tiletune.autotune.store import tables
from tiletune.autotune.store.location import MissingStoreError
from tiletune.autotune.store.store import Store


def start(job, source):
    command = [sys.executable, "-m", "support.writers", job, str(source)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT / "tests", env=environment(), text=True, **pipes)


def counted(store):
    columns = tables.studies.c
    with store._database.reading() as connection:
        return connection.scalar(sa.select(sa.func.sum(columns.ok + columns.wrong + columns.crashed)))


def follow(store, busy):
    """The shapes as a reader has them who only ever asks for changes."""
    seen, revision, last = {}, 0, False
    while not last:
        last = not busy()
        since, revision = revision, store.revision()
        seen |= {evidence.shape: evidence for evidence in store.evidence(since=since)}
        time.sleep(0.002)
    return seen


def open_once_made(source, maker):
    while True:
        try:
            return Store.open(source, read_only=True, wait_s=300)
        except MissingStoreError:
            assert maker.poll() is None, maker.stderr.read()
            time.sleep(0.05)


def test_64_processes_create_and_fill_one_database_and_a_reader_misses_no_change(database_url):
    with ThreadPoolExecutor() as pool, start("crowd", database_url) as crowd:
        output = pool.submit(crowd.communicate)
        with open_once_made(database_url, crowd) as store:
            seen = follow(store, lambda: not output.done())
            assert crowd.returncode == 0, output.result()[1]
            assert len(store.trials().items) == counted(store) == 3 * WRITERS + 2 * SHARED_SHAPES
            assert len(seen) == WRITERS + SHARED_SHAPES
            assert seen == {evidence.shape: evidence for evidence in store.evidence()}
    for each in seen.values():
        assert not {w.trial.config for w in each.winners} & {f.trial.config for f in each.failures}


def test_threads_share_one_store(store):
    with ThreadPoolExecutor(8) as pool:
        writes = [pool.submit(store.record, study(n % 40), [passed(n)]) for n in range(120)]
        seen = follow(store, lambda: not all(write.done() for write in writes))
    assert [write.exception() for write in writes] == [None] * 120
    assert len(store.trials().items) == counted(store) == 120
    assert seen == {evidence.shape: evidence for evidence in store.evidence()}


def assert_whole(source, acknowledged):
    """Every round that was acknowledged is there, no round is half there, and writing goes on."""
    with Store.open(source) as store:
        trials = [item.trial for item in store.trials().items]
        assert set(acknowledged) <= {trial.uid for trial in trials}
        assert len(trials) == counted(store) == 2 * sum(trial.ok for trial in trials)
        assert store.winner(study()).trial == trials[-1]
        store.finish_search(study(), "goes on")


def test_kill_9_keeps_every_trial_that_was_recorded(database_url):
    for rounds in (1, 30):
        with start("forever", database_url) as writer:
            acknowledged = [writer.stdout.readline().strip() for _ in range(rounds)]
            writer.kill()
            acknowledged += writer.stdout.read().split()
        assert_whole(database_url, acknowledged)


def test_a_full_disk_is_named_and_the_database_still_opens(tmp_path):
    acknowledged, message = start("full", tmp_path / "a.db").communicate()
    assert "the disk is full" in message
    assert "Traceback" not in message
    assert_whole(tmp_path / "a.db", acknowledged.split())
