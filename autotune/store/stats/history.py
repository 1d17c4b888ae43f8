"""One shape through time: its studies under each version and environment, and the verdicts on them."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import baselines, rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.stats import shapes
from tiletune.autotune.store.stats.shapes import ShapeRow
from tiletune.autotune.values.records import Environment, Phase, Status, Timing, Verdict

MAX_VERDICTS = 200


@dataclass(frozen=True, slots=True)
class Reading:
    """The fastest finalist of a run that tuned or validated the shape."""

    measured_at: datetime
    run: int | None
    phase: Phase
    config: Mapping[str, Any]
    latency_us: float


@dataclass(frozen=True, slots=True)
class StudyHistory:
    """The shape under one kernel version and environment."""

    study_id: int
    kernel_version: str
    environment: Environment
    trials: int
    baselines: dict[str, Timing]
    readings: list[Reading]


@dataclass(frozen=True, slots=True)
class Judgement:
    """`ratio` is the latency then over `tuned_us`. The versions are None where the check was skipped."""

    created_at: datetime
    run: int | None
    verdict: Verdict
    detail: str
    config: Mapping[str, Any]
    tuned_us: float | None
    ratio: float | None
    replacement: Mapping[str, Any] | None
    environment: Environment | None
    kernel_version: str | None


@dataclass(frozen=True, slots=True)
class ShapeHistory:
    """Studies come oldest first, verdicts newest first. `withdrawn` is under the latest version."""

    standing: ShapeRow
    studies: list[StudyHistory]
    verdicts: list[Judgement]
    withdrawn: list[Mapping[str, Any]]


# What never fitted in a search was never served either, and so is not worth naming.
_WITHDRAWN = (
    sa.select(t.trials.c.config)
    .select_from(t.withdrawals.join(t.shapes).join(t.trials, t.trials.c.id == t.withdrawals.c.trial_id))
    .join(t.studies, t.studies.c.id == t.trials.c.study_id)
    .join(t.kernels, (t.kernels.c.name == t.shapes.c.kernel) & (t.kernels.c.version == t.studies.c.version))
    .where(t.shapes.c.key == sa.bindparam("key"))
    .where(
        t.trials.c.status.concat("").in_([Status.WRONG, Status.CRASHED]) | (t.trials.c.phase != Phase.SCREEN)
    )
    .distinct()
    .order_by(t.trials.c.config)
)


def history(connection: sa.Connection, key: str) -> ShapeHistory | None:
    standing = shapes.find(connection, key)
    if standing is None:
        return None
    query = sa.select(t.studies, *rows.ENVIRONMENT).select_from(rows.STUDIES).where(t.shapes.c.key == key)
    studies = [
        _study_history(connection, row) for row in connection.execute(query.order_by(t.studies.c.id)).all()
    ]
    return ShapeHistory(standing, studies, _verdicts(connection, studies), withdrawn(connection, standing))


def withdrawn(connection: sa.Connection, shape: ShapeRow) -> list[Mapping[str, Any]]:
    """The winner may have failed in another environment before it passed in this one."""
    failed = map(rows.config, connection.scalars(_WITHDRAWN, {"key": shape.shape_key}))
    return [config for config in failed if config != shape.config]


def why_unchecked(connection: sa.Connection, key: str) -> str:
    """Why the shape's last validation could not run it. Empty if it could, or had an excuse."""
    unchecked = t.validations.c.unchecked_version
    if all(column["name"] != unchecked.name for column in sa.inspect(connection).get_columns("validations")):
        return ""  # an older release's database, opened read-only
    verdicts = t.validations.join(t.studies, t.studies.c.id == t.validations.c.study_id).join(t.shapes)
    query = sa.select(t.validations.c.detail, unchecked).select_from(verdicts).where(t.shapes.c.key == key)
    query = query.where((t.validations.c.verdict != Verdict.SKIPPED) | unchecked.is_not(None))
    last = connection.execute(query.order_by(t.validations.c.id.desc()).limit(1)).first()
    return last.detail if last and last.unchecked_version is not None else ""


def _study_history(connection: sa.Connection, study: sa.Row) -> StudyHistory:
    count = sum(getattr(study, status) for status in Status)
    timings = baselines.of_study(connection, study.id)
    return StudyHistory(
        study.id, study.version, rows.environment(study), count, timings, _readings(connection, study.id)
    )


_FINALISTS = (
    sa.select(*t.trials.c["measured_at", "run_id", "phase", "config", "latency_us", "status"])
    .where(t.trials.c.study_id == sa.bindparam("study"), t.trials.c.phase != Phase.SCREEN.value)
    .order_by(t.trials.c.latency_us.desc())
)


def _readings(connection: sa.Connection, study_id: int) -> list[Reading]:
    # Imported trials have no run, so those of one day stand for one.
    fastest = {
        (run or at.date(), phase): Reading(at, run, Phase(phase), rows.config(config), us)
        for at, run, phase, config, us, status in connection.execute(_FINALISTS, {"study": study_id})
        if status == Status.OK and us
    }
    return sorted(fastest.values(), key=lambda reading: reading.measured_at)


_VERDICTS = sa.select(
    *t.validations.c["created_at", "run_id", "verdict", "detail", "config", "tuned_us", "ratio"],
    *t.validations.c["replacement", "checked_study_id"],
)


def _verdicts(connection: sa.Connection, studies: list[StudyHistory]) -> list[Judgement]:
    environments = {each.study_id: each.environment for each in studies}
    versions = {each.study_id: each.kernel_version for each in studies}
    query = _VERDICTS.where(rows.among(t.validations.c.study_id, list(environments)))
    return [
        Judgement(
            created_at=row.created_at,
            run=row.run_id,
            verdict=Verdict(row.verdict),
            detail=row.detail,
            config=rows.config(row.config),
            tuned_us=row.tuned_us,
            ratio=row.ratio,
            replacement=rows.config(row.replacement) if row.replacement else None,
            environment=environments.get(row.checked_study_id),
            kernel_version=versions.get(row.checked_study_id),
        )
        for row in connection.execute(query.order_by(t.validations.c.id.desc()).limit(MAX_VERDICTS))
    ]
