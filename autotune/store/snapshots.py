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
from tiletune.autotune.values.stored import Changes, Snapshot, StudyRecord

_DEVICE = operator.attrgetter(*(column.name for column in rows.DEVICE))
_ENVIRONMENT = operator.attrgetter(*(column.name for column in rows.ENVIRONMENT))


def take(connection: sa.Connection, kernel: str | None, device: str | None, everything: bool) -> Snapshot:
    found = (record for _, record in _records(connection, rows.within(kernel, device), everything) if record)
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
    chosen = (*wanted, sa.true() if until is None else t.shapes.c.revision <= until)
    return Changes(until, dict(_records(connection, chosen, everything=False)))


def place(study: Study) -> tuple[Any, ...]:
    # Numbers by size, so that a spreadsheet's rows run from small shapes to large.
    shape = list(map(_field_place, study.shape, study.shape.values()))
    return study.kernel, _DEVICE(study.device), shape, study.version, _ENVIRONMENT(study.environment)


@functools.lru_cache(4096, typed=True)  # most shapes share most values, and a service keeps every place
def _field_place(name: str, value: Any) -> tuple[str, float, str]:
    return name, value if isinstance(value, int | float) else 0, repr(value)


def _records(
    connection: sa.Connection, chosen: evidence.Conditions, everything: bool
) -> Iterable[tuple[Study, StudyRecord | None]]:
    """Each study with its record, or with None where it has no trial that travels."""
    studies = evidence.study_ids(chosen)
    tuned = {} if everything else {row.uid: row.id for row in rows.many(connection, _tuned(studies))}
    as_tuned = sa.select(t.trials.c.id).where(rows.among(t.trials.c.id, list(tuned.values()))).correlate(None)
    needed = sa.union_all(*evidence.deciding(chosen), as_tuned)
    wanted = t.trials.c.study_id.in_(studies) if everything else t.trials.c.id.in_(needed)
    timings = baselines.by_study(connection, studies)
    searches = _searches(connection, studies) if everything else {}
    for shape in evidence.by_shape(connection, chosen, wanted):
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
                timings.get(study_id, {}),
                tuple(sorted(searches.get(study_id, ()))),
            )
            yield each.study, record if trials else None


def _tuned(studies: sa.Select) -> sa.Select:
    """For each validated winner, the trial that the next validation holds it against: `tuned_figure`'s."""
    won, crowning = t.studies.alias(), t.trials.alias()
    final_at = sa.case((t.trials.c.phase == Phase.FINAL, t.trials.c.measured_at))
    is_borrowed = (t.studies.c.version != won.c.version) | final_at.is_(None)
    rank = sa.func.row_number().over(
        partition_by=won.c.id,
        order_by=(final_at.is_(None), is_borrowed, final_at.desc(), t.trials.c.measured_at),
    )
    passed = (
        sa.select(*t.trials.c["id", "uid"], rank.label("rank"))
        .select_from(t.winners)
        .join(crowning, (crowning.c.id == t.winners.c.trial_id) & (crowning.c.phase == Phase.VALIDATION))
        .join(won, won.c.id == t.winners.c.study_id)
        .join(t.studies, t.studies.c.shape_id == won.c.shape_id)
        .join(t.trials, (t.trials.c.study_id == t.studies.c.id) & (t.trials.c.config == t.winners.c.config))
        .where(
            won.c.id.in_(studies),
            # Not the bare column: SQLite would start from its index, and so read nearly every trial.
            t.trials.c.status.concat("") == Status.OK,
            t.trials.c.phase != Phase.SCREEN,
            t.trials.c.measured_at <= t.winners.c.measured_at,
        )
        .subquery()
    )
    return sa.select(passed.c.id, passed.c.uid).where(passed.c.rank == 1)


def _searches(connection: sa.Connection, studies: sa.Select) -> dict[int, list[str]]:
    found = defaultdict(list)
    for row in rows.many(connection, sa.select(t.searches).where(t.searches.c.study_id.in_(studies))):
        found[row.study_id].append(row.digest)
    return found
