"""Reading what travels, in an order that does not depend on the order of storing."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import baselines, evidence, registry, rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.values.evidence import fold
from tiletune.autotune.values.records import Phase, Status, Study
from tiletune.autotune.values.stored import Baseline, Changes, Snapshot, StudyRecord

_DEVICE = operator.attrgetter(*(column.name for column in rows.DEVICE))
_ENVIRONMENT = operator.attrgetter(*(column.name for column in rows.ENVIRONMENT))


def take(connection: sa.Connection, kernel: str | None, device: str | None, everything: bool) -> Snapshot:
    query = evidence.STUDIES.where(*rows.within(kernel, device))
    found = (record for _, record in _records(connection, query, everything) if record)
    records = sorted(found, key=lambda record: place(record.study))
    return replace(without_studies(connection, kernel, device), studies=records)


def without_studies(connection: sa.Connection, kernel: str | None, device: str | None) -> Snapshot:
    stored_kernels = registry.kernels(connection, kernel)
    kernels = {name: stored.with_targets(lambda _: "") for name, stored in stored_kernels.items()}
    devices = [stored for stored in registry.devices(connection) if device in (None, stored.device.name)]
    return Snapshot(kernels, devices, [])


def changes(connection: sa.Connection, kernel: str, device: str, since: int, shapes: int) -> Changes:
    wanted = (t.shapes.c.revision > since, *rows.within(kernel, device))
    later = sa.select(t.shapes.c.revision).where(*wanted).order_by(t.shapes.c.revision)
    until = connection.scalar(later.offset(shapes - 1).limit(1))
    query = evidence.STUDIES.where(*wanted, sa.true() if until is None else t.shapes.c.revision <= until)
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
    tuned = set() if everything else set(connection.scalars(_tuned(chosen, t.trials.c.uid)))
    needed = sa.union_all(*evidence.deciding(studies), _tuned(chosen, t.trials.c.id))
    wanted = t.trials.c.study_id.in_(chosen) if everything else t.trials.c.id.in_(needed)
    timings = _by_study(connection, t.baselines, chosen)
    searches = _by_study(connection, t.searches, chosen) if everything else defaultdict(list)
    for shape in evidence.by_shape(connection, studies, wanted):
        found = fold(list(shape.values()))
        winners, failures = {w.trial.uid for w in found.winners}, {f.trial.uid for f in found.failures}
        kept = winners | failures | {each.trial.uid for each in (*found.withdrawn, *found.passes)}
        for study_id, each in shape.items():
            trials = [trial for trial in each.trials if everything or trial.uid in kept or trial.uid in tuned]
            trials.sort(key=lambda trial: (trial.measured_at, trial.uid))
            record = StudyRecord(
                each.study,
                each.workload,
                tuple(trials),
                next((trial for trial in trials if trial.uid in winners), None),
                tuple(trial for trial in trials if trial.uid in failures),
                {row.name: Baseline(baselines.timing(row), row.measured_at) for row in timings[study_id]},
                tuple(sorted(row.digest for row in searches[study_id])),
            )
            yield each.study, record if trials else None


def _tuned(studies: sa.Select, column: sa.Column[Any]) -> sa.Select:
    """For each validated winner, the trial that the next validation holds it against: `tuned_figure`'s."""
    won, crowning = t.studies.alias(), t.trials.alias()
    final_at = sa.case((t.trials.c.phase == Phase.FINAL, t.trials.c.measured_at))
    is_borrowed = (t.studies.c.version != won.c.version) | final_at.is_(None)
    rank = sa.func.row_number().over(
        partition_by=won.c.id,
        order_by=(final_at.is_(None), is_borrowed, final_at.desc(), t.trials.c.measured_at),
    )
    passed = (
        sa.select(column, rank.label("rank"))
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
            t.trials.c.measured_at <= t.winners.c.measured_at,
        )
        .subquery()
    )
    return sa.select(passed.c[column.name]).where(passed.c.rank == 1)


def _by_study(connection: sa.Connection, table: sa.Table, studies: sa.Select) -> dict[int, list[sa.Row]]:
    found = defaultdict(list)
    for row in rows.many(connection, sa.select(table).where(table.c.study_id.in_(studies))):
        found[row.study_id].append(row)
    return found
