"""Verdicts on stored winners, and what a queued validation set out to check."""

from collections.abc import Sequence

import sqlalchemy as sa

from tiletune.autotune.store import rows, studies
from tiletune.autotune.store import tables as t
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Study, Trial, Validation, Verdict, Winner, now

_TRIALS = sa.select(t.trials.c.study_id, *rows.STUDY, *rows.WORKLOAD, *rows.TRIAL).select_from(
    rows.STUDIES.join(t.trials, t.trials.c.study_id == t.studies.c.id)
)
_PLANNED = _TRIALS.join(t.run_winners, t.run_winners.c.trial_id == t.trials.c.id).order_by(t.trials.c.id)


def record(
    connection: sa.Connection, validation: Validation, judged: int, checked: int | None, run: int | None
) -> None:
    """A run that is resumed after a crash judges a study again, and its later verdict stands."""
    is_unchecked = validation.verdict is Verdict.SKIPPED and not validation.excused
    last_seen = sa.select(t.kernels.c.version).filter_by(name=validation.winner.study.kernel)
    values = {
        "config": validation.winner.trial.config.to_json(),
        "tuned_us": validation.winner.trial.latency_us,
        "verdict": validation.verdict,
        "detail": validation.detail,
        "ratio": validation.ratio,
        "checked_study_id": checked,
        "trial_uid": validation.trial.uid if validation.trial else None,
        "replacement": None if validation.replacement is None else validation.replacement.to_json(),
        "unchecked_version": connection.scalar(last_seen) if is_unchecked else None,
        "created_at": now(),
    }
    save = rows.upsert(connection, t.validations).values(run_id=run, study_id=judged, **values)
    connection.execute(save.on_conflict_do_update(index_elements=["run_id", "study_id"], set_=values))


def plan(connection: sa.Connection, run: int, winners: Sequence[Winner]) -> None:
    found = sa.select(sa.literal(run), t.trials.c.id).where(t.trials.c.uid == sa.bindparam("uid"))
    if winners:
        add = rows.upsert(connection, t.run_winners).from_select(["run_id", "trial_id"], found)
        connection.execute(add.on_conflict_do_nothing(), [{"uid": w.trial.uid} for w in winners])


def planned(connection: sa.Connection, run: int) -> dict[Winner, Validation | None]:
    """Each winner as it was when the run began, and its verdict if it has one yet."""
    seen = _TRIALS.join(t.validations, t.validations.c.trial_uid == t.trials.c.uid)
    verdicts = connection.execute(sa.select(t.validations).filter_by(run_id=run))
    by_study = {row.study_id: row for row in verdicts}
    evidence = {
        row.uid: (rows.study(row), rows.trial(row))
        for row in connection.execute(seen.where(t.validations.c.run_id == run))
    }
    winners = {
        Winner(rows.study(row), rows.trial(row), rows.workload(row)): by_study.get(row.study_id)
        for row in connection.execute(_PLANNED.where(t.run_winners.c.run_id == run))
    }
    return {winner: _validation(winner, row, evidence) if row else None for winner, row in winners.items()}


def checked_before(connection: sa.Connection, run: int, study: Study, config: Config) -> Trial | None:
    """The trial that a run stored for this configuration before it was cut short, if it got that far."""
    if (ids := studies.find(connection, study)) is None:
        return None
    query = sa.select(t.trials).filter_by(study_id=ids.study, phase=Phase.VALIDATION, config=config.to_json())
    # The run is picked out here, or SQLite might walk all of its trials rather than the study's few.
    return next((rows.trial(row) for row in connection.execute(query).all() if row.run_id == run), None)


def _validation(winner: Winner, row: sa.Row, evidence: dict[str, tuple[Study, Trial]]) -> Validation:
    study, trial = evidence.get(row.trial_uid, (None, None))
    replacement = None if row.replacement is None else rows.config(row.replacement)
    return Validation(winner, Verdict(row.verdict), row.detail, study, trial, row.ratio, replacement)
