"""What the commands that run kernels share: finding the shapes, the run's record, and progress."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import typer
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from tiletune.autotune.cli.options import pairs
from tiletune.autotune.cli.output import errors, notice, print_json
from tiletune.autotune.cli.selection import select
from tiletune.autotune.exchange.browsing import scratch_copy, stored_schemas
from tiletune.autotune.lookup.targets import is_elsewhere, stored_target
from tiletune.autotune.store.location import MissingStoreError
from tiletune.autotune.store.store import Store
from tiletune.autotune.suites.entry import Entry
from tiletune.autotune.suites.read import read_suite
from tiletune.autotune.sweep.progress import Observer
from tiletune.autotune.sweep.session import ShapeRequest
from tiletune.autotune.values.catalog import builtin_schemas, installed_targets
from tiletune.autotune.values.errors import InputError, unknown
from tiletune.autotune.workers.pool import WorkerPool

_LINE_EVERY_S = 10.0


def entries_of(
    kernel: str | None, fields: list[str] | None, suite: str | None, db: str | None, all_lengths: bool
) -> list[Entry]:
    if (kernel is None) == (suite is None):
        raise InputError("give either KERNEL FIELD=VALUE... or --suite NAME_OR_FILE")
    if kernel is None:
        return read_suite(suite or "", all_lengths)
    entry = Entry(kernel if ":" in kernel else _target_of(kernel, db), pairs(fields))
    if schema := builtin_schemas().get(kernel):
        entry.shape(schema)  # refuses a bad shape now, without waiting for torch
    return [entry]


def _target_of(name: str, db: str | None) -> str:
    """A kernel that has been tuned is known by its name, like one that is installed."""
    if name in installed_targets():
        return name
    stored = stored_schemas(db)
    if name not in stored:
        known = {*installed_targets(), *stored}
        raise InputError(f"{unknown('kernel', name, known)}; name your own as file.py:name")
    return stored_target(stored[name])


def requests_of(pool: WorkerPool, entries: Sequence[Entry]) -> list[ShapeRequest]:
    """Every row is read before any is tuned."""
    requests, versions = [], dict[str, str]()
    for entry in entries:
        try:
            kernel = pool.load(entry.kernel)
            if versions.setdefault(kernel.schema.name, kernel.version) != kernel.version:
                raise InputError(f"two different kernels are called {kernel.schema.name}; give one a name=")
            requests.append(
                ShapeRequest(kernel, kernel.schema.parse(entry.fields_of(kernel.schema)), entry.name)
            )
        except InputError as error:
            raise InputError(f"{entry.place}: {error}" if entry.place else str(error)) from None
    return requests


def note_namesakes(store: Store, requests: Sequence[ShapeRequest]) -> None:
    """The default database is shared by all of a user's projects, and a kernel is known by its name alone."""
    stored = store.kernels()
    for name, kernel in {request.kernel.schema.name: request.kernel for request in requests}.items():
        known = stored.get(name)
        if known and known.version != kernel.version and is_elsewhere(kernel.schema.target, known.schema):
            notice(
                f"{name} was last tuned from {known.schema.target}. Each version keeps its own winners, but "
                "the bare name now means this one. If these are two kernels, give one a name="
            )


@contextlib.contextmanager
def open_results(
    db: str | None, as_json: bool, kernel: str | None = None, *, scratch: bool = False
) -> Iterator[Store]:
    """For a command that works on what is stored: a slip in `--db` must not leave a new database behind."""
    try:
        with scratch_copy(db) if scratch else Store.open(db, create=False) as store:
            yield store
    except MissingStoreError as error:
        if kernel:
            select({}, kernel, None)  # an unknown name is bad input, with a database or without
        if as_json:
            print_json({"run": None, "results": []})
        notice(str(error))
        raise typer.Exit(1) from None


def announce(pool: WorkerPool) -> None:
    if pool.devices[0].simulated:
        notice("No GPU: using Triton's interpreter. The checks are real; the latencies say nothing of a GPU.")
    else:
        cards = ", ".join(
            f"{sum(worker.device == d for worker in pool.workers)} × {d.name}" for d in pool.devices
        )
        notice(f"{cards}, Triton {pool.environment.triton}, torch {pool.environment.torch}")


@dataclass
class CommandRun(Observer):
    """A run's record, and its progress: a bar on a terminal, a line now and then in a log."""

    id: int
    bar: Progress
    results: list[dict[str, Any]] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    _last_line: float = 0.0

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.started

    def advance(self, done: float, total: int, note: str) -> None:
        elapsed_s = self.elapsed_s
        left = f"about {elapsed_s * (total - done) / done:.0f} s left" if done else ""
        self.bar.update(self.bar.task_ids[0], completed=done, total=total, left=f"{left}  {note}")
        if not errors.is_terminal and done and elapsed_s - self._last_line > _LINE_EVERY_S:
            self._last_line = elapsed_s
            notice(f"{done / total:.0%} of {total} shapes after {elapsed_s:.0f} s, {left}")


@contextlib.contextmanager
def recorded_run(store: Store, kind: str, request: Mapping[str, Any]) -> Iterator[CommandRun]:
    columns = (
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[left]}", markup=False),
    )
    with store.own_run(kind, request) as stored:
        run = CommandRun(stored.id, Progress(*columns, console=errors, transient=True))
        run.bar.add_task("", total=None, left="")
        try:
            with run.bar if errors.is_terminal else contextlib.nullcontext():
                yield run
        except KeyboardInterrupt:
            notice("Interrupted. The trials so far are stored; the same command goes on from there.")
            raise
        stored.results = run.results
