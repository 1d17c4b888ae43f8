"""The queue of runs, on each kind of database."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tiletune.autotune.runs.request import RunRequest
from tiletune.autotune.store import leases, tables
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import QueueFullError, RunConflictError
from tiletune.autotune.values.runs import Progress, RunState

REQUEST = RunRequest("validate").to_json()


@pytest.fixture
def runs(store):
    return store.queue


@pytest.fixture
def lapse(store):
    """What the passing of time does to the leases of dead processes."""

    def lapse_all():
        with store._database.writing() as connection:
            for table in (tables.runs, tables.workers):
                connection.execute(table.update().values(lease_until=0))

    return lapse_all


@pytest.fixture
def at_once(store):
    """Does something eight times at once, each over its own connections."""

    def each(action):
        with Store.open(store.url) as own:
            return action(own.queue)

    def run_all(action):
        with ThreadPoolExecutor(8) as threads:
            return list(threads.map(each, [action] * 8))

    return run_all


def test_of_workers_that_claim_at_once_exactly_one_gets_each_run(runs, at_once):
    ids = [runs.submit(REQUEST, None, 100) for _ in range(10)]
    claimed = at_once(lambda own: [run for run in ids if own.claim(run)])
    assert sorted(run for mine in claimed for run in mine) == ids


def test_retries_that_arrive_at_once_start_one_run(runs, at_once):
    assert len(set(at_once(lambda own: own.submit(REQUEST, "key", 100)))) == 1
    assert len(runs.queued()) == 1


def test_only_queued_runs_count_against_the_limit(runs):
    first = runs.submit(REQUEST, None, 1)
    with pytest.raises(QueueFullError):
        runs.submit(REQUEST, None, 1)
    runs.claim(first)
    assert runs.submit(REQUEST, None, 1) > first


def test_a_dead_workers_run_is_queued_again_and_its_claim_is_void(runs, lapse):
    run = runs.submit(REQUEST, None, 1)
    old = runs.claim(run)
    assert runs.renew(old, Progress(1, 4))
    lapse()
    assert (runs.get(run).state, runs.get(run).progress.done) == (RunState.QUEUED, 1)
    new = runs.claim(run)
    assert new.deaths == 1
    assert not runs.renew(old, Progress())
    runs.finish(old, RunState.FAILED, Progress(), None)
    runs.release(old, Progress(), None)
    assert runs.get(run).state is RunState.RUNNING
    runs.finish(new, RunState.DONE, Progress(4, 4), [{"verdict": "same"}])
    assert runs.get(run).results == [{"verdict": "same"}]


def test_a_run_that_is_handed_back_counts_no_death(runs):
    run = runs.submit(REQUEST, None, 1)
    runs.release(runs.claim(run), Progress(), None)
    assert runs.claim(run).deaths == 0


def test_a_cancel_holds_even_if_the_worker_dies_first(runs, lapse):
    run = runs.submit(REQUEST, None, 1)
    claim = runs.claim(run)
    runs.cancel(run)
    assert runs.get(run).cancelling
    assert not runs.renew(claim, Progress())
    lapse()
    assert runs.get(run).state is RunState.CANCELLED
    assert runs.claim(run) is None


def test_a_finished_run_cannot_be_cancelled(runs):
    run = runs.submit(REQUEST, None, 1)
    runs.finish(runs.claim(run), RunState.DONE, Progress(), [])
    with pytest.raises(RunConflictError, match="already ended"):
        runs.cancel(run)


def test_a_commands_run_lives_as_long_as_the_command_and_no_worker_takes_it(store, runs, lapse, monkeypatch):
    monkeypatch.setattr(leases, "RENEW_S", 0.01)
    with Store.open(store.url) as command:
        run = command.begin_run("tune", {"kernel": "scale"})
        lapse()
        while runs.get(run).state is not RunState.RUNNING:
            time.sleep(0.01)
        with pytest.raises(RunConflictError, match="interrupt the process"):
            runs.cancel(run)
    time.sleep(0.3)  # for a renewal that was under way
    lapse()
    assert (runs.get(run).state, runs.claim(run)) == (RunState.FAILED, None)
    assert "ended without finishing" in runs.get(run).error
    assert runs.counts()[RunState.FAILED] == 1


def test_a_worker_is_listed_only_while_it_renews_its_lease(runs, lapse):
    worker = leases.WorkerRecord("host:1", ["interpreter"], "3.6.0", ["rope"])
    runs.announce(worker)
    assert runs.workers() == [worker]
    lapse()
    assert runs.workers() == []


def test_pages_go_from_the_newest_run_back(runs):
    ids = [runs.submit(REQUEST, None, 100) for _ in range(3)]
    first = runs.page(limit=2)
    last = runs.page(before=first.next, limit=2)
    assert ([run.id for run in first.items + last.items], last.next) == (ids[::-1], None)
