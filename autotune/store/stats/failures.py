"""Failures: exact counts by status, and the causes of the latest. The view `v_failures` has all causes."""

import re
from collections import Counter
from dataclasses import dataclass

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.values.records import Status

RECENT_STUDIES = 10
MAX_TRIALS = 2_000
MAX_CAUSES = 8
_CAUSE_CHARACTERS = 240
_NUMBER = re.compile(r"(?<![A-Za-z\d_])\d[\d.]*(?:e[-+]?\d+)?")
_FAILED = [status for status in Status if status is not Status.OK]


@dataclass(frozen=True, slots=True)
class Cause:
    """Failures whose first lines differ only in their numbers. `example` is one, from the study named."""

    example: str
    trials: int
    shape_key: str
    study_id: int


@dataclass(frozen=True, slots=True)
class StatusFailures:
    """`trials` is exact. The causes count only the trials of the shapes that most lately failed so."""

    status: Status
    trials: int
    causes: list[Cause]


@dataclass(frozen=True, slots=True)
class Failures:
    """`trials` counts those that passed too."""

    trials: int
    items: list[StatusFailures]


def failures(connection: sa.Connection, kernel: str | None = None, device: str | None = None) -> Failures:
    wanted = [] if kernel is None else [t.shapes.c.kernel == kernel]
    if device is not None:
        wanted.append(t.shapes.c.device_id.in_(sa.select(t.devices.c.id).filter_by(name=device)))
    sums = sa.select(*(sa.func.coalesce(sa.func.sum(t.studies.c[status]), 0) for status in Status))
    found = connection.execute((sums.join_from(t.studies, t.shapes) if wanted else sums).where(*wanted))
    totals = dict(zip(Status, found.one(), strict=True))
    items = [
        StatusFailures(status, totals[status], _causes(connection, status, wanted))
        for status in _FAILED
        if totals[status]
    ]
    return Failures(sum(totals.values()), items)


def _causes(connection: sa.Connection, status: Status, wanted: list[sa.ColumnElement[bool]]) -> list[Cause]:
    # EXISTS rather than a join, so that the studies are walked from the newest and the walk ends early.
    belongs = sa.exists().where(t.shapes.c.id == t.studies.c.shape_id, *wanted)
    key = sa.select(t.shapes.c.key).where(t.shapes.c.id == t.studies.c.shape_id).scalar_subquery()
    recent = sa.select(t.studies.c.id, key).where(t.studies.c[status] > 0, belongs)
    keys = dict(connection.execute(recent.order_by(t.studies.c.id.desc()).limit(RECENT_STUDIES)).all())
    # Joined to "", the status is no use to an index, and SQLite takes the one by study.
    details = sa.select(t.trials.c.study_id, sa.func.substr(t.trials.c.detail, 1, _CAUSE_CHARACTERS)).where(
        rows.among(t.trials.c.study_id, list(keys)), t.trials.c.status.concat("") == status.value
    )
    counts: Counter[str] = Counter()
    examples = {}
    for study_id, detail in connection.execute(details.limit(MAX_TRIALS)):
        line = detail.partition("\n")[0]
        pattern = _NUMBER.sub("", line)
        counts[pattern] += 1
        examples[pattern] = Cause(line, counts[pattern], keys[study_id], study_id)
    return [examples[pattern] for pattern, _ in counts.most_common(MAX_CAUSES)]
