"""Reading what travels, in an order that does not depend on the order of storing."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import baselines, registry, revisions, rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.stored import Baseline, Changes, Snapshot, StoredKernel, StudyRecord
from tiletune.autotune.values.records import Phase, Status, Study, Trial

_STUDIES = sa.select(t.studies.c.id, *rows.STUDY, *rows.WORKLOAD).select_from(rows.STUDIES)
_DEVICE = operator.attrgetter(*(column.name for column in rows.DEVICE))
_ENVIRONMENT = operator.attrgetter(*(column.name for column in rows.ENVIRONMENT))


def take(connection: sa.Connection, kernel: str | None, device: str | None, everything: bool) -> Snapshot:
    filters = {t.shapes.c.kernel: kernel, t.devices.c.name: device}
    query = _STUDIES.where(*(column == value for column, value in filters.items() if value is not None))
    found = (record for _, record in _records(connection, query, everything) if record)
    records = sorted(found, key=lambda record: place(record.study))
    return replace(without_studies(connection, kernel, device), studies=records)


def without_studies(connection: sa.Connection, kernel: str | None, device: str | None) -> Snapshot:
    kernels = {
        name: StoredKernel(replace(stored.schema, target=""), stored.version)
        for name, stored in registry.kernels(connection).items()
        if kernel in (None, name)
    }
    devices = [stored for stored in registry.devices(connection) if device in (None, stored.device.name)]
    return Snapshot(kernels, devices, [])


def changes(connection: sa.Connection, since: int, shapes: int) -> Changes:
    later = sa.select(t.shapes.c.revision).where(t.shapes.c.revision > since).order_by(t.shapes.c.revision)
    until = connection.scalar(later.offset(shapes - 1).limit(1)) or revisions.current(connection)
    query = _STUDIES.where(t.shapes.c.revision > since, t.shapes.c.revision <= until)
    return Changes(until, dict(_records(connection, query, everything=False)))


def place(study: Study) -> tuple[Any, ...]:
    # Numbers by size, so that a spreadsheet's rows run from small shapes to large.
    shape = [_field_place(name, v) for name, v in study.shape.items()]
    return study.kernel, _DEVICE(study.device), shape, study.version, _ENVIRONMENT(study.environment)


@functools.lru_cache(4096, typed=True)  # most shapes share most values, and a service keeps every place
def _field_place(name: str, value: Any) -> tuple[str, float, str]:
    return name, value if isinstance(value, int | float) else 0, repr(value)


def _records(
    connection: sa.Connection, studies: sa.Select, everything: bool
) -> Iterable[tuple[Study, StudyRecord | None]]:
    """Each study with its record, or with None where it has no trial that travels."""
    chosen = studies.with_only_columns(t.studies.c.id)
    winners = set(connection.scalars(_winners(chosen)))
    withdrawals = set(connection.scalars(_withdrawals(chosen)))
    trials = _trials(connection, chosen, everything)
    timings = _by_study(connection, t.baselines, chosen)
    searches = _by_study(connection, t.searches, chosen) if everything else defaultdict(list)
    for row in connection.execute(studies):
        study, record = rows.study(row), None
        if found := sorted(trials.pop(row.id, []), key=lambda pair: (pair[1].measured_at, pair[1].uid)):
            record = StudyRecord(
                study,
                rows.workload(row),
                tuple(trial for _, trial in found),
                next((trial for trial_id, trial in found if trial_id in winners), None),
                tuple(trial for trial_id, trial in found if trial_id in withdrawals),
                {each.name: Baseline(baselines.timing(each), each.measured_at) for each in timings[row.id]},
                tuple(sorted(each.digest for each in searches[row.id])),
            )
        yield study, record


def _trials(
    connection: sa.Connection, studies: sa.Select, everything: bool
) -> dict[int, list[tuple[int, Trial]]]:
    evidence = sa.union_all(_winners(studies), _withdrawals(studies), _tuned(studies))
    wanted = t.trials.c.study_id.in_(studies) if everything else t.trials.c.id.in_(evidence)
    found = defaultdict(list)
    for row in connection.execute(sa.select(t.trials).where(wanted)):
        found[row.study_id].append((row.id, rows.trial(row)))
    return found


def _winners(studies: sa.Select) -> sa.Select:
    return sa.select(t.winners.c.trial_id).where(t.winners.c.study_id.in_(studies))


def _withdrawals(studies: sa.Select) -> sa.Select:
    shapes = studies.with_only_columns(t.studies.c.shape_id)
    return sa.select(t.withdrawals.c.trial_id).where(t.withdrawals.c.shape_id.in_(shapes))


def _tuned(studies: sa.Select) -> sa.Select:
    """For each validated winner, the trial that the next validation holds it against: `tuned_figure`'s."""
    won, crowning = t.studies.alias(), t.trials.alias()
    final_at = sa.case((t.trials.c.phase == Phase.FINAL, t.trials.c.measured_at))
    rank = sa.func.row_number().over(
        partition_by=won.c.id, order_by=(final_at.desc().nulls_last(), t.trials.c.measured_at)
    )
    passed = (
        sa.select(t.trials.c.id, rank.label("rank"))
        .select_from(t.winners)
        .join(crowning, (crowning.c.id == t.winners.c.trial_id) & (crowning.c.phase == Phase.VALIDATION))
        .join(won, won.c.id == t.winners.c.study_id)
        .join(t.studies, t.studies.c.shape_id == won.c.shape_id)
        .join(t.trials, (t.trials.c.study_id == t.studies.c.id) & (t.trials.c.config == t.winners.c.config))
        .where(
            won.c.id.in_(studies.correlate(None)),
            # Not the bare column: SQLite would start from its index, and so read nearly every trial.
            t.trials.c.status.concat("") == Status.OK,
            t.trials.c.phase != Phase.SCREEN,
        )
        .subquery()
    )
    return sa.select(passed.c.id).where(passed.c.rank == 1)


def _by_study(connection: sa.Connection, table: sa.Table, studies: sa.Select) -> dict[int, list[sa.Row]]:
    found = defaultdict(list)
    for row in connection.execute(sa.select(table).where(table.c.study_id.in_(studies))):
        found[row.study_id].append(row)
    return found
