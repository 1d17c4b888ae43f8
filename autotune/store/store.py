"""The database, as the rest of tiletune sees it."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa

from tiletune.autotune.store import (
    baselines,
    copying,
    evidence,
    leases,
    merging,
    pruning,
    registry,
    revisions,
    rows,
    snapshots,
    studies,
    tables,
    trials,
    validations,
    winners,
)
from tiletune.autotune.store.database import Database
from tiletune.autotune.store.location import locate
from tiletune.autotune.store.opening import open_database
from tiletune.autotune.store.queue import RunQueue
from tiletune.autotune.store.revisions import News, Position
from tiletune.autotune.store.stats.stats import Stats
from tiletune.autotune.store.studies import StudyIds
from tiletune.autotune.store.trials import Addition, append
from tiletune.autotune.values.errors import StoreError
from tiletune.autotune.values.evidence import ShapeEvidence
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import (
    Device,
    Environment,
    Limits,
    Study,
    Timing,
    Trial,
    Validation,
    Winner,
    Workload,
    now,
)
from tiletune.autotune.values.runs import OwnRun
from tiletune.autotune.values.schema import Schema
from tiletune.autotune.values.setups import SetupUse
from tiletune.autotune.values.stored import (
    Changes,
    Merged,
    Page,
    Prunable,
    Snapshot,
    StoredDevice,
    StoredKernel,
    StoredTrial,
)

_PAGE = 20_000


class Store:
    """Safe to share between threads. Every failure is a StoreError."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.queue = RunQueue(database)
        self.stats = Stats(database)

    @classmethod
    def open(
        cls,
        source: str | Path | None = None,
        *,
        read_only: bool = False,
        create: bool = True,
        wait_s: float = 30.0,
    ) -> Self:
        """Create or migrate the database as needed, unless `read_only`. `wait_s` bounds a wait for a lock.

        A database that does not exist, and may not be created, raises `location.MissingStoreError`.
        """
        return cls(open_database(locate(source), read_only, create and not read_only, wait_s))

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        """What another process must open. It holds the password: for messages, use `name`."""
        location = self._database.location
        if location.path:
            return f"sqlite:///{location.path}" if _is_plain(location.path) else str(location.path)
        return location.url.render_as_string(hide_password=False)

    @property
    def name(self) -> str:
        return self._database.location.name

    @property
    def read_only(self) -> bool:
        return self._database.read_only

    def save_kernel(self, schema: Schema, version: str) -> None:
        with self._database.writing() as connection:
            if registry.save_kernel(connection, StoredKernel(schema, version)):
                revisions.advance(connection)

    def kernels(self) -> dict[str, StoredKernel]:
        with self._database.reading() as connection:
            return registry.kernels(connection)

    def note_device(self, device: Device, environment: Environment) -> None:
        with self._database.writing() as connection:
            if registry.note_device(connection, device, environment):
                revisions.advance(connection)

    def devices(self) -> list[StoredDevice]:
        with self._database.reading() as connection:
            return registry.devices(connection)

    def record_limits(self, device: Device, limits: Limits) -> None:
        with self._database.writing() as connection:
            registry.record_limits(connection, device, limits)

    @contextlib.contextmanager
    def _writing(self, study: Study) -> Iterator[tuple[sa.Connection, StudyIds]]:
        """With the study made and its shape locked. No id is remembered, since the file may be replaced."""
        with self._database.writing() as connection:
            ids, new_device = studies.add(connection, study)
            studies.lock(connection, ids.shape)
            yield connection, ids
            if new_device:
                revisions.advance(connection)

    def open_study(self, study: Study, workload: Workload) -> None:
        with self._writing(study) as (connection, ids):
            if studies.describe(connection, ids.study, workload):
                revisions.advance(connection, [ids.shape])

    def record(self, study: Study, trials: Iterable[Trial], run: int | None = None) -> None:
        """Append the trials whose uid is new, as one round, and derive the winner, in one transaction."""
        with self._writing(study) as (connection, ids):
            ordered = winners.in_order(connection, ids.shape, list(trials))
            new = append(connection, [Addition(ids.study, study.kernel, ordered)], run)
            if winners.follow(connection, ids, new.get(ids.study, ())):
                revisions.advance(connection, [ids.shape])

    def record_baselines(self, study: Study, timings: Mapping[str, Timing], run: int | None = None) -> None:
        """The name "default" is the default configuration, and every other is a peer."""
        with self._writing(study) as (connection, ids):
            baselines.record(connection, ids.study, timings, now(), run)
            revisions.advance(connection, [ids.shape])

    def baselines(self, study: Study) -> dict[str, Timing]:
        with self._database.reading() as connection:
            ids = studies.find(connection, study)
            return baselines.of_study(connection, ids.study) if ids else {}

    def record_validation(self, validation: Validation, run: int | None) -> None:
        """The verdict and its evidence. Its trial is stored by `record`."""
        with self._writing(validation.winner.study) as (connection, judged):
            checked = studies.add(connection, validation.study)[0].study if validation.study else None
            validations.record(connection, validation, judged.study, checked, run)
            revisions.advance(connection, [judged.shape])

    def plan_validation(self, run: int, winners: Sequence[Winner]) -> None:
        with self._database.writing() as connection:
            validations.plan(connection, run, winners)

    def planned_validations(self, run: int) -> dict[Winner, Validation | None]:
        with self._database.reading() as connection:
            return validations.planned(connection, run)

    def checked_before(self, run: int, study: Study, config: Config) -> Trial | None:
        with self._database.reading() as connection:
            return validations.checked_before(connection, run, study, config)

    def tuned(self, kernel: str | None = None) -> set[tuple[str, str]]:
        """Each kernel and device name that has records."""
        with self._database.reading() as connection:
            return studies.tuned(connection, kernel)

    def study_trials(self, study: Study) -> list[Trial]:
        """Oldest first."""
        with self._database.reading() as connection:
            ids = studies.find(connection, study)
            return trials.of_study(connection, ids.study) if ids else []

    def winner(self, study: Study) -> Winner | None:
        with self._database.reading() as connection:
            ids = studies.find(connection, study)
            return evidence.winner(connection, ids.study) if ids else None

    def finish_search(self, study: Study, digest: str) -> None:
        with self._writing(study) as (connection, ids):
            studies.finish_search(connection, ids.study, digest)

    def search_finished(self, study: Study, digest: str) -> bool:
        with self._database.reading() as connection:
            ids = studies.find(connection, study)
            return ids is not None and studies.search_finished(connection, ids.study, digest)

    def related_studies(self, study: Study, limit: int) -> list[Study]:
        """The kernel's other studies that have a winner, newest first."""
        with self._database.reading() as connection:
            return studies.related(connection, study.kernel, studies.find(connection, study), limit)

    def setups(self, kernel: str | None = None, device: str | None = None) -> list[SetupUse]:
        """The versions that each kernel was measured under on each device, the last used first."""
        with self._database.reading() as connection:
            return studies.setups(connection, kernel, device)

    def history(self, kernel: str, shape: Shape, device: Device) -> list[tuple[Study, Trial]]:
        """A shape's trials over all versions and environments, oldest first."""
        with self._database.reading() as connection:
            return trials.history(connection, kernel, shape, device)

    def evidence(
        self, kernel: str | None = None, since: int = 0, device: str | None = None
    ) -> list[ShapeEvidence]:
        """Of each shape that changed after revision `since`, whole: it replaces what was held before."""
        with self._database.reading() as connection:
            return evidence.changed(connection, since, *rows.within(kernel, device))

    def shape_evidence(self, study: Study) -> ShapeEvidence:
        """Of the study's shape, under every version and environment."""
        key = studies.shape_key(study.kernel, study.shape, study.device)
        with self._database.reading() as connection:
            found = evidence.changed(connection, 0, tables.shapes.c.key == key)
        return found[0] if found else ShapeEvidence(study.kernel, study.device, study.shape)

    def revision(self) -> int:
        """Rises whenever evidence, a baseline, a verdict, a kernel or a device's environment changes."""
        with self._database.reading() as connection:
            return revisions.current(connection)

    def follow(self, known: Position | None) -> News:
        """Where the database stands, and from which revision a reader at `known` must read."""
        with self._database.reading() as connection:
            return revisions.follow(connection, known or Position())

    def trials(
        self,
        kernel: str | None = None,
        fields: Mapping[str, Any] | None = None,
        status: str | None = None,
        run: int | None = None,
        device: str | None = None,
        after: int | None = None,
        limit: int | None = None,
        newest_first: bool = False,
    ) -> Page[StoredTrial]:
        """In the order stored. `fields` are parsed values that the shape must have; `device` is a name."""
        with self._database.reading() as connection:
            conditions = trials.matching(connection, kernel, fields, status, run, device)
            return trials.page(connection, conditions, after, limit, newest_first)

    def count_trials(self, kernel: str | None, device: str | None) -> int:
        with self._database.reading() as connection:
            conditions = trials.matching(connection, kernel, None, None, None, device)
            query = sa.select(sa.func.count()).select_from(tables.trials).where(*conditions)
            return connection.execute(query).scalar_one()

    def each_trial(
        self, kernel: str | None, fields: Mapping[str, Any], device: str | None
    ) -> Iterator[StoredTrial]:
        """For going over more trials than the memory may hold."""
        after = None
        while True:
            page = self.trials(kernel, fields, device=device, after=after, limit=_PAGE)
            yield from page.items
            if (after := page.next) is None:
                return

    def snapshot(
        self, kernel: str | None = None, device: str | None = None, everything: bool = False
    ) -> Snapshot:
        """The winners and withdrawals with their evidence, or with `everything` every trial."""
        with self._database.reading() as connection:
            return snapshots.take(connection, kernel, device, everything)

    def snapshot_without_studies(self, kernel: str | None = None, device: str | None = None) -> Snapshot:
        with self._database.reading() as connection:
            return snapshots.without_studies(connection, kernel, device)

    def changes(self, kernel: str, device: str, since: int, shapes: int = 1000) -> Changes:
        """What a snapshot holds of the first so many `shapes` that changed after revision `since`."""
        with self._database.reading() as connection:
            return snapshots.changes(connection, kernel, device, since, shapes)

    def merge(self, snapshot: Snapshot) -> Merged:
        """Merging the same snapshot again changes nothing, or finishes a merge that was cut short."""
        return merging.merge(self._database, snapshot)

    def copy_to(self, path: Path) -> None:
        """Fills a new or empty SQLite file. Writers are not held up."""
        copying.copy(self._database, path)

    def count_unknown(self, other: "Store") -> int:
        """How many of the other's trials this one lacks."""
        with other._database.reading() as theirs, self._database.reading() as ours:
            pages = theirs.scalars(sa.select(tables.trials.c.uid)).partitions(_PAGE)
            return sum(len(uids) - len(trials.known(ours, uids)) for uids in pages)

    def prunable(self) -> list[Prunable]:
        with self._database.reading() as connection:
            return pruning.prunable(connection)

    def prune(self) -> int:
        return pruning.prune(self._database)

    def compact(self) -> None:
        pruning.compact(self._database)

    @contextlib.contextmanager
    def own_run(self, kind: str, request: Mapping[str, Any]) -> Iterator[OwnRun]:
        """Begins a run, and stores how it ends."""
        run = OwnRun(self.begin_run(kind, request))
        try:
            yield run
        except BaseException as error:
            state = "cancelled" if isinstance(error, KeyboardInterrupt) else "failed"
            with contextlib.suppress(StoreError):  # the first error is the one to show
                self.end_run(run.id, state, error=str(error))
            raise
        self.end_run(run.id, "done", run.results)

    def begin_run(self, kind: str, request: Mapping[str, Any]) -> int:
        """A run that this process does itself, at once."""
        at = now()
        row = {"kind": kind, "state": "running", "request": dict(request), "created_at": at, "started_at": at}
        with self._database.writing() as connection:
            run_id = leases.begin_own_run(self._database, connection, row)
        self._database.runs_under_way[run_id] = at
        return run_id

    def end_run(self, id: int, state: str, results: list[Any] | None = None, error: str = "") -> None:
        row = {"state": state, "results": results, "error": error, "finished_at": now()}
        try:
            with self._database.writing() as connection:
                connection.execute(tables.runs.update().filter_by(id=id), row)
        finally:
            self._database.runs_under_way.pop(id, None)


def _is_plain(path: Path) -> bool:
    """Whether the path reads the same inside a URL."""
    return not set("?%") & set(str(path))
