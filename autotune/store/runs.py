"""The queue of runs. A run's state is read through its lease: when that runs out, its worker is dead."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import leases
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.leases import LEASE_S, Worker, clock
from tiletune.autotune.store.store import Store
from tiletune.autotune.store.stored import Page
from tiletune.autotune.values.errors import TiletuneError
from tiletune.autotune.values.records import now

_ABANDONED = "its process ended without finishing it; what it had measured is stored"
_PLAIN = t.runs.c["id", "kind", "kernel", "durable", "cancelling", "done", "total", "note", "worker", "error"]
_TIMES = t.runs.c["created_at", "started_at", "finished_at"]


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


class QueueFullError(TiletuneError):
    """Too many runs are waiting."""


class RunConflictError(TiletuneError):
    """What was asked cannot be squared with a run that exists."""


@dataclass(frozen=True, slots=True)
class Progress:
    done: float = 0.0
    total: int = 0
    note: str = ""


@dataclass(frozen=True, slots=True)
class Run:
    """A `durable` run is queued for workers; any other is a command's own. Lists leave out `results`."""

    id: int
    kind: str
    kernel: str | None
    state: State
    durable: bool
    cancelling: bool
    progress: Progress
    worker: str | None
    error: str
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    request: dict[str, Any] | None = None
    results: list[Any] | None = None


@dataclass(frozen=True, slots=True)
class Claim:
    """The right to work on a run. It is void once another worker has claimed the run after it."""

    run: int
    number: int
    deaths: int


class Runs:
    def __init__(self, store: Store) -> None:
        self._store = store

    def submit(self, request: Mapping[str, Any], key: str | None, most_queued: int) -> int:
        """Queues a run and gives its id, or that of the run which `key` has already started."""
        with self._store.writing() as connection:
            connection.execute(sa.select(t.counter).with_for_update())  # submitters take turns
            earlier = sa.select(t.runs.c.id, t.runs.c.request).filter_by(idempotency_key=key)
            if key is not None and (row := connection.execute(earlier).first()):
                if row.request != request:
                    raise RunConflictError(f"that Idempotency-Key started run {row.id}, a different request")
                return row.id
            queued = sa.select(sa.func.count()).where(_is(connection, State.QUEUED))
            if connection.execute(queued).scalar_one() >= most_queued:
                raise QueueFullError(
                    f"{most_queued} runs are queued, the limit; wait for some, or cancel them"
                )
            add = t.runs.insert().values(
                kind=request["kind"],
                kernel=request["kernel"],
                state=State.QUEUED,
                request=request,
                durable=True,
                idempotency_key=key,
                total=len(request["shapes"]),
                created_at=now(),
            )
            return connection.execute(add.returning(t.runs.c.id)).scalar_one()

    def get(self, run_id: int) -> Run | None:
        with self._store.reading() as connection:
            query = _select(connection, t.runs.c.request, t.runs.c.results).where(t.runs.c.id == run_id)
            return next(map(_run, connection.execute(query).all()), None)

    def page(self, state: State | None = None, before: int | None = None, limit: int = 100) -> Page[Run]:
        """Newest first. Only queued runs come with their requests."""
        with self._store.reading() as connection:
            request = sa.case((_is(connection, State.QUEUED), t.runs.c.request)).label("request")
            query = _select(connection, request).order_by(t.runs.c.id.desc()).limit(limit + 1)
            if state:
                query = query.where(_is(connection, state))
            if before is not None:
                query = query.where(t.runs.c.id < before)
            found = [_run(row) for row in connection.execute(query)]
        return Page(found[:limit], found[limit - 1].id if len(found) > limit else None)

    def queued(self) -> list[Run]:
        """Oldest first, with their requests."""
        with self._store.reading() as connection:
            query = _select(connection, t.runs.c.request).where(_is(connection, State.QUEUED))
            return [_run(row) for row in connection.execute(query.order_by(t.runs.c.id))]

    def counts(self) -> dict[State, int]:
        with self._store.reading() as connection:
            states = sa.select(_state(connection)).subquery()
            found = connection.execute(sa.select(states.c.state, sa.func.count()).group_by(states.c.state))
            return dict.fromkeys(State, 0) | {State(state): count for state, count in found}

    def cancel(self, run_id: int) -> None:
        """A queued run is cancelled at once, and a running one when its worker has stopped."""
        with self._store.writing() as connection:
            query = _select(connection).where(t.runs.c.id == run_id).with_for_update()
            run, change = _run(connection.execute(query).one()), t.runs.update().filter_by(id=run_id)
            if run.state in (State.DONE, State.FAILED):
                raise RunConflictError(f"run {run_id} has already ended: its state is {run.state}")
            if run.state is State.QUEUED:
                connection.execute(change.values(state=State.CANCELLED, finished_at=now()))
            elif run.state is State.RUNNING and not run.durable:
                raise RunConflictError(f"run {run_id} is a command's own: interrupt the process {run.worker}")
            elif run.state is State.RUNNING:
                connection.execute(change.values(cancelling=True))

    def claim(self, run_id: int) -> Claim | None:
        """One statement, so of several workers that try at once exactly one gets the run."""
        with self._store.writing() as connection:
            take = t.runs.update().where(t.runs.c.id == run_id, _is(connection, State.QUEUED))
            take = take.values(
                state=State.RUNNING,
                claims=t.runs.c.claims + 1,
                deaths=t.runs.c.deaths + sa.case((t.runs.c.state == State.RUNNING, 1), else_=0),
                started_at=sa.func.coalesce(t.runs.c.started_at, sa.literal(now(), t.runs.c.started_at.type)),
                **leases.first_lease(connection),
            )
            row = connection.execute(take.returning(*t.runs.c["id", "claims", "deaths"])).first()
            return Claim(*row) if row else None

    def renew(self, claim: Claim, progress: Progress) -> bool:
        """Says whether to go on: not if the run is being cancelled, or has passed to another worker."""
        with self._store.writing() as connection:
            renewal = _held(claim).values(lease_until=clock(connection) + LEASE_S, **_columns(progress))
            return connection.scalar(renewal.returning(t.runs.c.cancelling)) is False

    def finish(
        self, claim: Claim, state: State, progress: Progress, results: list[Any] | None, error: str = ""
    ) -> None:
        ending = {"state": state, "results": results, "error": error, "finished_at": now()}
        with self._store.writing() as connection:
            connection.execute(_held(claim).values(**ending, **_columns(progress)))

    def release(self, claim: Claim, progress: Progress, results: list[Any] | None) -> None:
        """Gives up a run that is unfinished: it is queued again, unless it was being cancelled."""
        cancelled = {"state": State.CANCELLED, "results": results, "finished_at": now()}
        with self._store.writing() as connection:
            held = _held(claim).values(_columns(progress))
            connection.execute(held.where(~t.runs.c.cancelling).values(state=State.QUEUED))
            connection.execute(held.values(cancelled))

    def announce(self, worker: Worker) -> None:
        with self._store.writing() as connection:
            leases.announce(connection, worker)

    def retire(self, worker: Worker) -> None:
        with self._store.writing() as connection:
            leases.retire(connection, worker.name)

    def workers(self) -> list[Worker]:
        with self._store.reading() as connection:
            return leases.live_workers(connection)


def _state(connection: sa.Connection) -> sa.Label[str]:
    run = t.runs.c
    return sa.case(
        ((run.state != State.RUNNING) | (run.lease_until >= clock(connection)), run.state),
        (~run.durable, State.FAILED.value),
        (run.cancelling, State.CANCELLED.value),
        else_=State.QUEUED.value,
    ).label("state")


def _is(connection: sa.Connection, state: State) -> sa.ColumnElement[bool]:
    # The first test follows from the second, and lets the index do the work.
    return t.runs.c.state.in_([state, State.RUNNING]) & (_state(connection) == state)


def _select(connection: sa.Connection, *more: sa.ColumnElement[Any]) -> sa.Select[Any]:
    return sa.select(*_PLAIN, *_TIMES, _state(connection), *more)


def _held(claim: Claim) -> sa.Update:
    return t.runs.update().filter_by(id=claim.run, claims=claim.number, state=State.RUNNING)


def _columns(progress: Progress) -> dict[str, Any]:
    return {"done": progress.done, "total": progress.total, "note": progress.note}


def _run(row: sa.Row) -> Run:
    values = row._asdict()
    state = values["state"] = State(row.state)
    values["progress"] = Progress(values.pop("done"), values.pop("total"), values.pop("note"))
    values["cancelling"] = row.cancelling and state is State.RUNNING
    if state is State.FAILED and row.finished_at is None:
        values["error"] = _ABANDONED
    return Run(**values)
