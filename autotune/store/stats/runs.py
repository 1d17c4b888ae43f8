"""What a run has stored so far. One that is under way, or was cut short, has no results of its own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.values.records import Phase, Status

NOT_CHECKED = "not checked"
UNFINISHED = "unfinished"


@dataclass(frozen=True, slots=True)
class RunShape:
    """One shape of a run. `config` is the winner that was judged or found."""

    outcome: str
    kernel: str
    shape: Mapping[str, Any]
    name: str | None = None
    device: str | None = None
    config: Mapping[str, Any] | None = None
    latency_us: float | None = None
    ratio: float | None = None
    detail: str = ""
    replacement: Mapping[str, Any] | None = None


_RUN = sa.bindparam("run", type_=sa.BigInteger())
_STUDIES = t.studies.join(t.shapes).join(t.devices)
_PLACE = (t.shapes.c.kernel, t.shapes.c.shape, t.studies.c.name, t.devices.c.name.label("device"))
_JUDGED = (
    sa.select(*_PLACE, *t.validations.c["verdict", "config", "ratio", "detail", "replacement"])
    .add_columns(t.trials.c.latency_us)
    .select_from(_STUDIES.join(t.validations, t.validations.c.study_id == t.studies.c.id))
    .outerjoin(t.trials, t.trials.c.uid == t.validations.c.trial_uid)
    .where(t.validations.c.run_id == _RUN)
    .order_by(t.validations.c.id)
)
_LEFT = (
    sa.select(*_PLACE, t.trials.c.config)
    .select_from(_STUDIES.join(t.trials).join(t.run_winners))
    .where(t.run_winners.c.run_id == _RUN)
    .where(~sa.exists().where(t.validations.c.run_id == _RUN, t.validations.c.study_id == t.studies.c.id))
    .order_by(t.run_winners.c.trial_id)
)
_COUNTS = (
    sa.select(t.trials.c.study_id, sa.func.count().label("trials"))
    .add_columns(sa.func.count().filter(t.trials.c.status != Status.OK).label("failed"))
    .where(t.trials.c.run_id == _RUN)
    .group_by(t.trials.c.study_id)
    .subquery()
)
_TRIED = (
    sa.select(*_PLACE, _COUNTS)
    .select_from(_STUDIES.join(_COUNTS, _COUNTS.c.study_id == t.studies.c.id))
    .order_by(t.studies.c.id)
)
# The winner of a study's last round comes last. Joined to "", the status is no use to an index.
_FINALS = (
    sa.select(*t.trials.c["study_id", "config", "latency_us"])
    .where(t.trials.c.run_id == _RUN, t.trials.c.phase == Phase.FINAL)
    .where(t.trials.c.status.concat("") == Status.OK)
    .order_by(t.trials.c.measured_at, t.trials.c.latency_us.desc())
)


def judged(connection: sa.Connection, run: int) -> Iterator[RunShape]:
    """The verdicts, and then the winners that it set out to check and has not."""
    for row in connection.execute(_JUDGED, {"run": run}).all():
        replacement = rows.config(row.replacement) if row.replacement else None
        yield _shape(
            row.verdict,
            row,
            row.config,
            latency_us=row.latency_us,
            ratio=row.ratio,
            detail=row.detail,
            replacement=replacement,
        )
    for row in connection.execute(_LEFT, {"run": run}).all():
        yield _shape(NOT_CHECKED, row, row.config)


def tuned(connection: sa.Connection, run: int) -> Iterator[RunShape]:
    """The shapes that it stored a trial of. One is finished when the run has given it a winner."""
    winners = {row.study_id: row for row in connection.execute(_FINALS, {"run": run})}
    for row in connection.execute(_TRIED, {"run": run}).all():
        detail = f"trials kept: {row.trials:,}, of which {row.failed:,} failed"
        if won := winners.get(row.study_id):
            yield _shape("ok", row, won.config, latency_us=won.latency_us, detail=detail)
        else:
            yield _shape(UNFINISHED, row, None, detail=detail)


def _shape(outcome: str, row: sa.Row, config: str | None, **rest: Any) -> RunShape:
    knobs = rows.config(config) if config else None
    return RunShape(outcome, row.kernel, rows.shape(row.shape), row.name, row.device, knobs, **rest)
