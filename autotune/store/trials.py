"""Appending trials, and reading them back."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.studies import shape_key
from tiletune.autotune.values.fields import MAX_INT
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.records import Device, Status, Study, Trial
from tiletune.autotune.values.stored import Page, StoredTrial

_UIDS_A_QUERY = 500
_KNOWN = sa.select(t.trials.c.uid).where(t.trials.c.uid.in_(sa.bindparam("uids", expanding=True)))
_APPEND = t.trials.insert()
_LATEST = sa.bindparam("latest", type_=t.studies.c.last_trial_at.type)
_COUNT = (
    t.studies.update()
    .where(t.studies.c.id == sa.bindparam("study"))
    .values({status.value: t.studies.c[status.value] + sa.bindparam(f"more_{status}") for status in Status})
    .values(
        last_trial_at=sa.case((t.studies.c.last_trial_at > _LATEST, t.studies.c.last_trial_at), else_=_LATEST)
    )
)


class Addition(NamedTuple):
    study_id: int
    kernel: str
    trials: Sequence[Trial]


def known(connection: sa.Connection, uids: Sequence[str]) -> set[str]:
    parts = (uids[start : start + _UIDS_A_QUERY] for start in range(0, len(uids), _UIDS_A_QUERY))
    return {uid for part in parts for uid in connection.scalars(_KNOWN, {"uids": part})}


def append(
    connection: sa.Connection, additions: Sequence[Addition], run: int | None
) -> dict[int, list[Trial]]:
    """Store the trials not yet known, and give them by their studies' ids. The shapes must be locked."""
    seen = known(connection, [trial.uid for each in additions for trial in each.trials])
    new, values = defaultdict[int, list[Trial]](list), []
    for study_id, kernel, trials in additions:
        for trial in trials:
            if trial.uid not in seen:
                seen.add(trial.uid)
                new[study_id].append(trial)
                values.append(
                    rows.from_trial(trial) | {"study_id": study_id, "kernel": kernel, "run_id": run}
                )
    if new:
        connection.execute(_APPEND, values)
        connection.execute(_COUNT, [_counts(study_id, trials) for study_id, trials in new.items()])
    return dict(new)


def _counts(study_id: int, trials: Sequence[Trial]) -> dict[str, Any]:
    counts = Counter(trial.status for trial in trials)
    more = {f"more_{status}": counts[status] for status in Status}
    return {"study": study_id, "latest": max(trial.measured_at for trial in trials), **more}


def of_study(connection: sa.Connection, study_id: int) -> list[Trial]:
    query = (
        sa.select(*rows.TRIAL).filter_by(study_id=study_id).order_by(t.trials.c.measured_at, t.trials.c.id)
    )
    return [rows.trial(row) for row in connection.execute(query)]


def history(
    connection: sa.Connection, kernel: str, shape: Shape, device: Device
) -> list[tuple[Study, Trial]]:
    studies = _studies(connection, t.shapes.c.key == shape_key(kernel, shape, device))
    query = sa.select(t.trials).where(rows.among(t.trials.c.study_id, list(studies)))
    found = connection.execute(query.order_by(t.trials.c.measured_at, t.trials.c.id))
    return [(studies[row.study_id], rows.trial(row)) for row in found]


def _studies(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> dict[int, Study]:
    query = sa.select(t.studies.c.id, *rows.STUDY).select_from(rows.STUDIES).where(condition)
    return {row.id: rows.study(row) for row in connection.execute(query)}


def matching(
    connection: sa.Connection,
    kernel: str | None,
    fields: Mapping[str, Any] | None,
    status: str | None,
    run: int | None,
    device: str | None,
) -> list[sa.ColumnElement[bool]]:
    """Conditions on the trials table, for `page`."""
    if run is not None and abs(run) > MAX_INT:
        return [sa.false()]
    narrow = [] if run is None else [t.trials.c.run_id == run]
    if fields or device is not None:
        chosen, everything = _choose_studies(connection, kernel, Shape(fields or {}), device)
        narrow += [] if everything else [rows.among(t.trials.c.study_id, chosen)]
    broad = {t.trials.c.kernel: kernel, t.trials.c.status: status}
    # `column || ''` has no index. SQLite would walk a broad condition's rather than use a narrow one's.
    return narrow + [
        (column + "" if narrow else column) == value for column, value in broad.items() if value is not None
    ]


def _choose_studies(
    connection: sa.Connection, kernel: str | None, fields: Shape, device: str | None
) -> tuple[list[int], bool]:
    """The ids of the kernel's studies that match, and whether that is all of them."""
    query = sa.select(t.studies.c.id, t.shapes.c.shape, t.devices.c.name).select_from(rows.STUDIES)
    found = connection.execute(query if kernel is None else query.where(t.shapes.c.kernel == kernel)).all()
    chosen = [
        study_id
        for study_id, shape, name in found
        if device in (None, name) and (not fields or fields.items() <= Shape.from_json(shape).items())
    ]
    return chosen, len(chosen) == len(found)


def page(
    connection: sa.Connection,
    conditions: Sequence[sa.ColumnElement[bool]],
    after: int | None,
    limit: int | None,
    newest_first: bool,
) -> Page[StoredTrial]:
    order = t.trials.c.id.desc() if newest_first else t.trials.c.id.asc()
    # The ids come from an index alone, so only the page's own rows are read.
    ids = sa.select(t.trials.c.id).where(*conditions)
    if after is not None:
        after = max(0, min(after, MAX_INT))
        ids = ids.where(t.trials.c.id < after if newest_first else t.trials.c.id > after)
    if limit is not None:
        ids = ids.order_by(order).limit(min(limit + 1, 2**31 - 1))
    found = connection.execute(sa.select(t.trials).where(t.trials.c.id.in_(ids)).order_by(order)).all()
    shown = found[:limit]
    studies = _studies(connection, rows.among(t.studies.c.id, list({row.study_id for row in shown})))
    items = [StoredTrial(row.id, studies[row.study_id], rows.trial(row), row.run_id) for row in shown]
    return Page(items, items[-1].id if items and len(found) > len(items) else None)
