"""Deriving winners and withdrawals from trials. Every function needs the shape to be locked."""

import math
from collections.abc import Mapping

import sqlalchemy as sa

from tiletune.autotune.store import baselines
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.studies import StudyIds
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Status, Trial


def qualifies(trial: Trial) -> bool:
    """Whether it passed the checks that a winner must."""
    return trial.ok and trial.phase != Phase.SCREEN


def withdraws(trial: Trial) -> bool:
    """Whether it bars its configuration under every version and environment, not only its own."""
    return trial.status == Status.WRONG or (not trial.ok and trial.phase == Phase.VALIDATION)


def derive(connection: sa.Connection, ids: StudyIds, new: Mapping[int, Trial]) -> bool:
    """Apply newly stored trials, in order. Says whether the shape's standing changed."""
    changed = False
    passed: dict[int, Trial] = {}
    for trial_id, trial in new.items():
        if qualifies(trial):
            reinstate(connection, ids.shape, trial.config)
            passed[trial_id] = trial
        elif not trial.ok:
            passed = {other_id: other for other_id, other in passed.items() if other.config != trial.config}
            changed |= depose(connection, ids.study, trial.config)
        if withdraws(trial):
            withdraw(connection, ids.shape, trial_id, trial.config)
            changed = True
    if passed:
        fastest = min(passed, key=lambda trial_id: passed[trial_id].latency_us or math.inf)
        crown(connection, ids.study, fastest, passed[fastest])
    return changed or bool(passed)


def crown(connection: sa.Connection, study_id: int, trial_id: int, trial: Trial) -> None:
    connection.execute(t.winners.delete().filter_by(study_id=study_id))
    figures = {"latency_us": trial.latency_us, "measured_at": trial.measured_at}
    row = {"study_id": study_id, "trial_id": trial_id, "config": trial.config.to_json(), **figures}
    connection.execute(t.winners.insert(), row | baselines.for_winner(connection, study_id))


def depose(connection: sa.Connection, study_id: int, config: Config) -> bool:
    remove = t.winners.delete().filter_by(study_id=study_id, config=config.to_json())
    return connection.execute(remove).rowcount > 0


def withdraw(connection: sa.Connection, shape_id: int, trial_id: int, config: Config) -> None:
    text = config.to_json()
    studies = sa.select(t.studies.c.id).filter_by(shape_id=shape_id)
    connection.execute(
        t.winners.delete().where(t.winners.c.study_id.in_(studies), t.winners.c.config == text)
    )
    reinstate(connection, shape_id, config)  # the newest trial takes an earlier one's place as the evidence
    connection.execute(t.withdrawals.insert(), {"trial_id": trial_id, "shape_id": shape_id, "config": text})


def reinstate(connection: sa.Connection, shape_id: int, config: Config) -> None:
    connection.execute(t.withdrawals.delete().filter_by(shape_id=shape_id, config=config.to_json()))
