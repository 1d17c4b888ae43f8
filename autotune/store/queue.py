"""The queue of runs. A run's state is read through its lease: when that runs out, its worker is dead."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import leases
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.database import Database
from tiletune.autotune.store.leases import LEASE_S, clock
from tiletune.autotune.values.errors import QueueFullError, RunConflictError
from tiletune.autotune.values.records import now
from tiletune.autotune.values.runs import Claim, Progress, Run, RunState, WorkerRecord
from tiletune.autotune.values.stored import Page

_ABANDONED = "its process ended without finishing it; what it had measured is stored"
_PLAIN = t.runs.c["id", "kind", "kernel", "durable", "cancelling", "done", "total", "note", "worker", "error"]
_TIMES = t.runs.c["created_at", "started_at", "finished_at"]


class RunQueue:
    def __init__(self, database: Database) -> None:
        self._database = database

    def submit(self, request: Mapping[str, Any], key: str | None, most_queued: int) -> int:
        """Queues a run and gives its id, or that of the run which `key` has already started."""
        with self._database.writing() as connection:
            connection.execute(sa.select(t.counter).with_for_update())  # submitters take turns
            earlier = sa.select(t.runs.c.id, t.runs.c.request).filter_by(idempotency_key=key)
            if key is not None and (row := connection.execute(earlier).first()):
                if row.request != request:
                    raise RunConflictError(f"that Idempotency-Key started run {row.id}, a different request")
                return row.id
            queued = sa.select(sa.func.count()).where(_is(connection, RunState.QUEUED))
            if connection.execute(queued).scalar_one() >= most_queued:
                raise QueueFullError(
                    f"{most_queued} runs are queued, the limit; wait for some, or cancel them"
                )
            add = t.runs.insert().values(
                kind=request["kind"],
                kernel=request["kernel"],
                state=RunState.QUEUED,
                request=request,
                durable=True,
                idempotency_key=key,
                total=len(request["shapes"]),
                created_at=now(),
            )
            return connection.execute(add.returning(t.runs.c.id)).scalar_one()

    def get(self, run_id: int) -> Run | None:
        with self._database.reading() as connection:
            query = _select(connection, t.runs.c.request, t.runs.c.results).where(t.runs.c.id == run_id)
            return next(map(_run, connection.execute(query).all()), None)

    def page(self, state: RunState | None = None, before: int | None = None, limit: int = 100) -> Page[Run]:
        """Newest first. Only queued runs come with their requests."""
        with self._database.reading() as connection:
            request = sa.case((_is(connection, RunState.QUEUED), t.runs.c.request)).label("request")
            query = _select(connection, request).order_by(t.runs.c.id.desc()).limit(limit + 1)
            if state:
                query = query.where(_is(connection, state))
            if before is not None:
                query = query.where(t.runs.c.id < before)
            found = [_run(row) for row in connection.execute(query)]
        return Page(found[:limit], found[limit - 1].id if len(found) > limit else None)

    def queued(self) -> list[Run]:
        """Oldest first, with their requests."""
        with self._database.reading() as connection:
            query = _select(connection, t.runs.c.request).where(_is(connection, RunState.QUEUED))
            return [_run(row) for row in connection.execute(query.order_by(t.runs.c.id))]

    def counts(self) -> dict[RunState, int]:
        with self._database.reading() as connection:
            states = sa.select(_state(connection)).subquery()
            found = connection.execute(sa.select(states.c.state, sa.func.count()).group_by(states.c.state))
            return dict.fromkeys(RunState, 0) | {RunState(state): count for state, count in found}

    def cancel(self, run_id: int) -> None:
        """A queued run is cancelled at once, and a running one when its worker has stopped."""
        with self._database.writing() as connection:
            query = _select(connection).where(t.runs.c.id == run_id).with_for_update()
            run, change = _run(connection.execute(query).one()), t.runs.update().filter_by(id=run_id)
            if run.state in (RunState.DONE, RunState.FAILED):
                raise RunConflictError(f"run {run_id} has already ended: its state is {run.state}")
            if run.state is RunState.QUEUED:
                connection.execute(change.values(state=RunState.CANCELLED, finished_at=now()))
            elif run.state is RunState.RUNNING and not run.durable:
                raise RunConflictError(f"run {run_id} is a command's own: interrupt the process {run.worker}")
            elif run.state is RunState.RUNNING:
                connection.execute(change.values(cancelling=True))

    def claim(self, run_id: int) -> Claim | None:
        """One statement, so of several workers that try at once exactly one gets the run."""
        with self._database.writing() as connection:
            take = t.runs.update().where(t.runs.c.id == run_id, _is(connection, RunState.QUEUED))
            take = take.values(
                state=RunState.RUNNING,
                claims=t.runs.c.claims + 1,
                deaths=t.runs.c.deaths + sa.case((t.runs.c.state == RunState.RUNNING, 1), else_=0),
                started_at=sa.func.coalesce(t.runs.c.started_at, sa.literal(now(), t.runs.c.started_at.type)),
                **leases.first_lease(connection),
            )
            row = connection.execute(take.returning(*t.runs.c["id", "claims", "deaths"])).first()
            return Claim(*row) if row else None

    @contextmanager
    def carrying_out(self, run: Run) -> Iterator[None]:
        """Meanwhile, a write fails if the file was replaced by one that lacks the run."""
        self._database.runs_under_way[run.id] = run.created_at
        try:
            yield
        finally:
            del self._database.runs_under_way[run.id]

    def renew(self, claim: Claim, progress: Progress) -> bool:
        """Says whether to go on: not if the run is being cancelled, or has passed to another worker."""
        with self._database.writing() as connection:
            renewal = _held(claim).values(lease_until=clock(connection) + LEASE_S, **_columns(progress))
            return connection.scalar(renewal.returning(t.runs.c.cancelling)) is False

    def finish(
        self, claim: Claim, state: RunState, progress: Progress, results: list[Any] | None, error: str = ""
    ) -> None:
        ending = {"state": state, "results": results, "error": error, "finished_at": now()}
        with self._database.writing() as connection:
            connection.execute(_held(claim).values(**ending, **_columns(progress)))

    def release(self, claim: Claim, progress: Progress, results: list[Any] | None) -> None:
        """Gives up a run that is unfinished: it is queued again, unless it was being cancelled."""
        cancelled = {"state": RunState.CANCELLED, "results": results, "finished_at": now()}
        with self._database.writing() as connection:
            held = _held(claim).values(_columns(progress))
            connection.execute(held.where(~t.runs.c.cancelling).values(state=RunState.QUEUED))
            connection.execute(held.values(cancelled))

    def announce(self, worker: WorkerRecord) -> None:
        with self._database.writing() as connection:
            leases.announce(connection, worker)

    def retire(self, worker: WorkerRecord) -> None:
        with self._database.writing() as connection:
            leases.retire(connection, worker.name)

    def workers(self) -> list[WorkerRecord]:
        with self._database.reading() as connection:
            return leases.live_workers(connection)


def _state(connection: sa.Connection) -> sa.Label[str]:
    run = t.runs.c
    return sa.case(
        ((run.state != RunState.RUNNING) | (run.lease_until >= clock(connection)), run.state),
        (~run.durable, RunState.FAILED.value),
        (run.cancelling, RunState.CANCELLED.value),
        else_=RunState.QUEUED.value,
    ).label("state")


def _is(connection: sa.Connection, state: RunState) -> sa.ColumnElement[bool]:
    # The first test follows from the second, and lets the index do the work.
    return t.runs.c.state.in_([state, RunState.RUNNING]) & (_state(connection) == state)


def _select(connection: sa.Connection, *more: sa.ColumnElement[Any]) -> sa.Select[Any]:
    return sa.select(*_PLAIN, *_TIMES, _state(connection), *more)


def _held(claim: Claim) -> sa.Update:
    return t.runs.update().filter_by(id=claim.run, claims=claim.number, state=RunState.RUNNING)


def _columns(progress: Progress) -> dict[str, Any]:
    return {"done": progress.done, "total": progress.total, "note": progress.note}


def _run(row: sa.Row) -> Run:
    values = row._asdict()
    state = values["state"] = RunState(row.state)
    values["progress"] = Progress(values.pop("done"), values.pop("total"), values.pop("note"))
    values["cancelling"] = row.cancelling and state is RunState.RUNNING
    if state is RunState.FAILED and row.finished_at is None:
        values["error"] = _ABANDONED
    return Run(**values)
