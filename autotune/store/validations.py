"""Verdicts on stored winners."""

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.values.records import Validation, now


def record(
    connection: sa.Connection, validation: Validation, judged: int, checked: int | None, run: int | None
) -> None:
    """A run that is resumed after a crash judges a study again, and its later verdict stands."""
    values = {
        "config": validation.winner.trial.config.to_json(),
        "tuned_us": validation.winner.trial.latency_us,
        "verdict": validation.verdict,
        "detail": validation.detail,
        "ratio": validation.ratio,
        "checked_study_id": checked,
        "trial_uid": validation.trial.uid if validation.trial else None,
        "replacement": None if validation.replacement is None else validation.replacement.to_json(),
        "created_at": now(),
    }
    save = rows.upsert(connection, t.validations).values(run_id=run, study_id=judged, **values)
    connection.execute(save.on_conflict_do_update(index_elements=["run_id", "study_id"], set_=values))
