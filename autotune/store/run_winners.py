"""What a durable validation set out to check, and the verdicts that it has reached."""

from collections.abc import Sequence

import sqlalchemy as sa

from tiletune.autotune.store import rows, studies
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Study, Trial, Validation, Verdict, Winner

_TRIALS = sa.select(t.trials.c.study_id, *rows.STUDY, *rows.WORKLOAD, *rows.TRIAL).select_from(
    rows.STUDIES.join(t.trials, t.trials.c.study_id == t.studies.c.id)
)
_PLANNED = _TRIALS.join(t.run_winners, t.run_winners.c.trial_id == t.trials.c.id).order_by(t.trials.c.id)


def tuned(store: Store) -> set[tuple[str, str]]:
    """Each kernel and device name that has records."""
    query = sa.select(t.shapes.c.kernel, t.devices.c.name).join(t.devices).distinct()
    with store.reading() as connection:
        return {(kernel, device) for kernel, device in connection.execute(query)}


def plan(store: Store, run: int, winners: Sequence[Winner]) -> None:
    found = sa.select(sa.literal(run), t.trials.c.id).where(t.trials.c.uid == sa.bindparam("uid"))
    if winners:
        with store.writing() as connection:
            add = rows.upsert(connection, t.run_winners).from_select(["run_id", "trial_id"], found)
            connection.execute(add.on_conflict_do_nothing(), [{"uid": w.trial.uid} for w in winners])


def planned(store: Store, run: int) -> dict[Winner, Validation | None]:
    """Each winner as it was when the run began, and its verdict if it has one yet."""
    seen = _TRIALS.join(t.validations, t.validations.c.trial_uid == t.trials.c.uid)
    with store.reading() as connection:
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


def checked_before(store: Store, run: int, study: Study, config: Config) -> Trial | None:
    """The trial that a run stored for this configuration before it was cut short, if it got that far."""
    with store.reading() as connection:
        if (ids := studies.find(connection, study)) is None:
            return None
        query = sa.select(t.trials).filter_by(
            study_id=ids.study, phase=Phase.VALIDATION, config=config.to_json()
        )
        # The run is picked out here, or SQLite might walk all of its trials rather than the study's few.
        return next((rows.trial(row) for row in connection.execute(query).all() if row.run_id == run), None)


def _validation(winner: Winner, row: sa.Row, evidence: dict[str, tuple[Study, Trial]]) -> Validation:
    study, trial = evidence.get(row.trial_uid, (None, None))
    replacement = None if row.replacement is None else rows.config(row.replacement)
    return Validation(winner, Verdict(row.verdict), row.detail, study, trial, row.ratio, replacement)
