"""Keeping the tables of winners and withdrawals as `fold` has them. The shape must be locked."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import baselines, rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.studies import StudyIds
from tiletune.autotune.values.evidence import StudyTrials, as_round, fold, qualifies
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Status, Study, Trial

SHAPES_A_BATCH = 500
_SHAPE = t.studies.c.shape_id == sa.bindparam("shape")
_STUDIES = sa.select(t.studies.c.id, *rows.STUDY).select_from(rows.STUDIES).where(_SHAPE)
# `fold` does not look into a shape, and parsing them would be an eighth of an import's merging.
_SHAPELESS = sa.select(
    *t.studies.c["id", "shape_id"],
    sa.literal("{}").label("shape"),
    *(column for column in rows.STUDY if column.name != "shape"),
).select_from(rows.STUDIES)
_LAST_TRIAL_AT = sa.select(sa.func.max(t.studies.c.last_trial_at)).where(_SHAPE)
_WINNERS = sa.select(t.winners.c.study_id, t.winners.c.trial_id).join(t.studies).where(_SHAPE)
_WITHDRAWALS = sa.select(t.withdrawals).where(t.withdrawals.c.shape_id == sa.bindparam("shape"))
_FALLS_BACK = sa.select(
    sa.exists().where(t.withdrawals.c.shape_id == sa.bindparam("shape"))
    & ~sa.exists().where(t.winners.c.study_id == sa.bindparam("study"))
    | sa.exists().where(t.studies.c.id == sa.bindparam("study"), t.studies.c.call_signature.is_not(None))
)
# Joined to "", the status is no use to an index, and SQLite takes the one by study.
_FAILED = t.trials.c.status.concat("") != Status.OK.value
_FINALS = t.trials.c.phase != Phase.SCREEN.value
_TRIALS = sa.select(t.trials).join(t.studies).where(_SHAPE)


def in_order(connection: sa.Connection, shape_id: int, trials: Sequence[Trial]) -> list[Trial]:
    """The trials as one round, after all that is stored: a slow clock must not undo a failure."""
    if not any(map(_decides, trials)):
        return list(trials)
    if last := connection.scalar(_LAST_TRIAL_AT, {"shape": shape_id}):
        earliest = last + timedelta(microseconds=1)
        trials = [replace(trial, measured_at=max(trial.measured_at, earliest)) for trial in trials]
    passed_at = [trial.measured_at for trial in trials if qualifies(trial)]
    return as_round(trials, max(passed_at)) if passed_at else list(trials)


def follow(connection: sa.Connection, ids: StudyIds, new: Collection[Trial]) -> bool:
    """Takes in newly stored trials. Says whether the shape's evidence may have changed."""
    if not any(map(_decides, new)):
        return bool(new) and bool(connection.scalar(_FALLS_BACK, {"shape": ids.shape, "study": ids.study}))
    derive(connection, ids.shape, {trial.config for trial in new})
    return True


def derive(connection: sa.Connection, shape_id: int, configs: Collection[Config]) -> None:
    """Only `configs` have new trials, so the failures of others that cannot win are not read."""
    shape = {"shape": shape_id}
    found = list(connection.execute(_TRIALS.where(_FINALS), shape))
    screened = _TRIALS.where(~_FINALS, _FAILED)
    texts = {config.to_json() for config in configs} | {row.config for row in found}
    found += connection.execute(screened.where(t.trials.c.config.in_(texts)), shape)
    trials = defaultdict(list)
    for row in found:
        trials[row.study_id].append(rows.trial(row))
    studies: dict[int, Study] = {row.id: rows.study(row) for row in connection.execute(_STUDIES, shape)}
    folded = fold([StudyTrials(study, trials[study_id]) for study_id, study in studies.items()])
    by_uid = {row.uid: row for row in found}
    _set_winners(connection, shape_id, [by_uid[winner.trial.uid] for winner in folded.winners])
    _set_withdrawals(connection, shape_id, [by_uid[f.trial.uid] for f in folded.failures], texts)


def derive_all(connection: sa.Connection) -> list[int]:
    """After a migration. Gives the shapes that it went over: those with a failure."""
    failed = sum(t.studies.c[status] for status in Status if status is not Status.OK) > 0
    shape_ids = list(connection.scalars(sa.select(t.studies.c.shape_id).where(failed).distinct()))  # type: ignore[arg-type]
    for start in range(0, len(shape_ids), SHAPES_A_BATCH):
        derive_anew(connection, shape_ids[start : start + SHAPES_A_BATCH])
    return shape_ids


def derive_anew(connection: sa.Connection, shape_ids: Sequence[int]) -> set[str]:
    """`derive` for many shapes, from all of their trials, in a few statements. Gives the winners' uids."""
    of_shapes = rows.among(t.studies.c.shape_id, shape_ids)
    study_ids = sa.select(t.studies.c.id).where(of_shapes)
    trials, latencies = defaultdict(list), defaultdict[int, dict[str, float]](dict)
    found = connection.execute(
        sa.select(t.trials).where(t.trials.c.study_id.in_(study_ids), _FINALS | _FAILED)
    )
    by_uid = {row.uid: row for row in found}
    for row in by_uid.values():
        trials[row.study_id].append(rows.trial(row))
    timings = sa.select(*t.baselines.c["study_id", "name", "latency_us"])
    for study_id, name, latency_us in connection.execute(
        timings.where(t.baselines.c.study_id.in_(study_ids))
    ):
        latencies[study_id][name] = latency_us
    shapes = defaultdict(list)
    for row in connection.execute(_SHAPELESS.where(of_shapes)):
        shapes[row.shape_id].append(StudyTrials(rows.study(row), trials[row.id]))
    folded = {shape_id: fold(studies) for shape_id, studies in shapes.items()}
    won = [by_uid[winner.trial.uid] for each in folded.values() for winner in each.winners]
    withdrawals = [
        _withdrawal(shape_id, by_uid[failure.trial.uid])
        for shape_id, each in folded.items()
        for failure in each.failures
    ]
    connection.execute(t.winners.delete().where(t.winners.c.study_id.in_(study_ids)))
    connection.execute(t.withdrawals.delete().where(rows.among(t.withdrawals.c.shape_id, shape_ids)))
    if won:
        connection.execute(
            t.winners.insert(), [_winner(r) | baselines.figures(latencies[r.study_id]) for r in won]
        )
    if withdrawals:
        connection.execute(t.withdrawals.insert(), withdrawals)
    return {row.uid for row in won}


def _winner(trial: sa.Row) -> dict[str, Any]:
    figures = {"config": trial.config, "latency_us": trial.latency_us, "measured_at": trial.measured_at}
    return {"study_id": trial.study_id, "trial_id": trial.id, **figures}


def _withdrawal(shape_id: int, trial: sa.Row) -> dict[str, Any]:
    return {"trial_id": trial.id, "shape_id": shape_id, "config": trial.config}


def _decides(trial: Trial) -> bool:
    return qualifies(trial) or not trial.ok


def _set_winners(connection: sa.Connection, shape_id: int, winners: Sequence[sa.Row]) -> None:
    stored = {row.trial_id: row.study_id for row in connection.execute(_WINNERS, {"shape": shape_id})}
    if gone := [stored[trial_id] for trial_id in stored.keys() - {row.id for row in winners}]:
        connection.execute(t.winners.delete().where(rows.among(t.winners.c.study_id, gone)))
    for row in winners:
        if row.id not in stored:
            connection.execute(
                t.winners.insert(), _winner(row) | baselines.for_winner(connection, row.study_id)
            )


def _set_withdrawals(
    connection: sa.Connection, shape_id: int, failures: Sequence[sa.Row], configs: Collection[str]
) -> None:
    found = connection.execute(_WITHDRAWALS, {"shape": shape_id})
    stored = {row.trial_id for row in found if row.config in configs}
    if gone := stored - {row.id for row in failures}:
        connection.execute(t.withdrawals.delete().where(rows.among(t.withdrawals.c.trial_id, list(gone))))
    if new := [_withdrawal(shape_id, row) for row in failures if row.id not in stored]:
        connection.execute(t.withdrawals.insert(), new)
