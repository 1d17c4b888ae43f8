"""Finding and making the rows that trials hang from."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.registry import environment_id, find_or_add
from tiletune.autotune.values.mappings import Shape, digest
from tiletune.autotune.values.records import Device, Study, Workload
from tiletune.autotune.values.setups import Setup, SetupUse


class StudyIds(NamedTuple):
    study: int
    shape: int


def shape_key(kernel: str, shape: Shape, device: Device) -> str:
    return digest(kernel, shape.to_json(), device.name, device.arch, str(device.multiprocessors))


def shape_text(shape: Shape) -> str:
    """In the kernel's order of fields."""
    return json.dumps(shape, separators=(",", ":"))


def add_all(connection: sa.Connection, studies: Sequence[Study]) -> list[StudyIds]:
    """`add` and `lock` for many, in a few statements."""
    environments = {e: environment_id(connection, e) for e in dict.fromkeys(s.environment for s in studies)}
    devices = {
        device: find_or_add(connection, t.devices, asdict(device), environment_id=environments[environment])[
            0
        ]
        for device, environment in {s.device: s.environment for s in reversed(studies)}.items()
    }
    keys = [shape_key(study.kernel, study.shape, study.device) for study in studies]
    shapes = [
        {"key": key, "kernel": s.kernel, "device_id": devices[s.device], "shape": shape_text(s.shape)}
        for key, s in dict(zip(keys, studies, strict=True)).items()
    ]
    connection.execute(rows.upsert(connection, t.shapes).on_conflict_do_nothing(), shapes)
    found = connection.execute(sa.select(*t.shapes.c["key", "id"]).where(t.shapes.c.key.in_(set(keys))))
    shape_ids = {key: shape_id for key, shape_id in found}  # noqa: C416  (dict() takes a result for a mapping)
    lock_all(connection, list(shape_ids.values()))
    names = ("shape_id", "version", "environment_id")
    wanted = [
        (shape_ids[k], s.version, environments[s.environment]) for k, s in zip(keys, studies, strict=True)
    ]
    add_rows = rows.upsert(connection, t.studies).on_conflict_do_nothing()
    connection.execute(add_rows, [dict(zip(names, each, strict=True)) for each in wanted])
    query = sa.select(t.studies.c.id, *t.studies.c[names]).where(
        rows.among(t.studies.c.shape_id, list(shape_ids.values()))
    )
    ids = {tuple(key): study_id for study_id, *key in connection.execute(query)}
    return [StudyIds(ids[each], each[0]) for each in wanted]


_FIND = (
    sa.select(t.studies.c.id, t.studies.c.shape_id)
    .select_from(t.studies.join(t.shapes).join(t.environments))
    .where(*(c == sa.bindparam(c.name) for c in (t.shapes.c.key, t.studies.c.version, *rows.ENVIRONMENT)))
)


def find(connection: sa.Connection, study: Study) -> StudyIds | None:
    key = shape_key(study.kernel, study.shape, study.device)
    row = connection.execute(
        _FIND, {"key": key, "version": study.version, **asdict(study.environment)}
    ).first()
    return StudyIds(*row) if row else None


def add(connection: sa.Connection, study: Study) -> tuple[StudyIds, bool]:
    """The study's ids, made if need be, and whether its device is new."""
    if ids := find(connection, study):
        return ids, False
    environment = environment_id(connection, study.environment)
    device, new_device = find_or_add(connection, t.devices, asdict(study.device), environment_id=environment)
    shape, _ = find_or_add(
        connection,
        t.shapes,
        {"key": shape_key(study.kernel, study.shape, study.device)},
        kernel=study.kernel,
        device_id=device,
        shape=shape_text(study.shape),
    )
    lock(connection, shape)
    key = {"shape_id": shape, "version": study.version, "environment_id": environment}
    return StudyIds(find_or_add(connection, t.studies, key)[0], shape), new_device


_LOCK = sa.select(t.shapes.c.id).where(t.shapes.c.id == sa.bindparam("id")).with_for_update(key_share=True)


def lock(connection: sa.Connection, shape_id: int) -> None:
    """Writers of one shape take turns, since a trial of one study can withdraw the winner of another."""
    if connection.dialect.name != "sqlite":
        connection.execute(_LOCK, {"id": shape_id})


def lock_all(connection: sa.Connection, shape_ids: Sequence[int]) -> None:
    """In one order, so that two such writers cannot each wait for the other."""
    if connection.dialect.name != "sqlite":
        query = sa.select(t.shapes.c.id).where(rows.among(t.shapes.c.id, shape_ids)).order_by(t.shapes.c.id)
        connection.execute(query.with_for_update(key_share=True))


def describe(connection: sa.Connection, study_id: int, workload: Workload) -> bool:
    """Store the facts that `workload` gives. Says whether a study with trials was described anew."""
    row = connection.execute(sa.select(*rows.WORKLOAD).where(t.studies.c.id == study_id)).one()
    known = asdict(rows.workload(row))
    changes = {name: value for name, value in asdict(workload).items() if value not in (None, known[name])}
    if not changes:
        return False
    connection.execute(t.studies.update().filter_by(id=study_id), changes)
    return connection.scalar(sa.select(t.studies.c.last_trial_at).filter_by(id=study_id)) is not None


def related(connection: sa.Connection, kernel: str, but: StudyIds | None, limit: int) -> list[Study]:
    query = (
        sa.select(*rows.STUDY)
        .select_from(rows.STUDIES.join(t.winners))
        .where(t.shapes.c.kernel == kernel, t.studies.c.id != (but.study if but else 0))
        .order_by(t.winners.c.measured_at.desc(), t.winners.c.trial_id.desc())
    )
    return [rows.study(row) for row in connection.execute(query.limit(limit))]


def tuned(connection: sa.Connection, kernel: str | None) -> set[tuple[str, str]]:
    """It steps through the index of shapes from kernel to kernel, so their number costs nothing."""
    first = sa.select(sa.func.min(t.shapes.c.kernel))
    found, name = set[tuple[str, str]](), kernel or connection.scalar(first)
    while name is not None:
        has_records = sa.exists().where(
            t.shapes.c.kernel == name, t.shapes.c.device_id == t.devices.c.id, t.shapes.c.revision > 0
        )
        found |= {(name, d) for d in connection.scalars(sa.select(t.devices.c.name).where(has_records))}
        name = None if kernel else connection.scalar(first.where(t.shapes.c.kernel > name))
    return found


def setups(connection: sa.Connection, kernel: str | None, device: str | None) -> list[SetupUse]:
    keys = (t.shapes.c.kernel, t.devices.c.name, t.studies.c.version, *rows.ENVIRONMENT)
    last = sa.func.max(t.studies.c.last_trial_at).label("last")
    query = (
        sa.select(*keys, sa.func.count().label("shapes"), last)
        .select_from(rows.STUDIES)
        .where(t.studies.c.last_trial_at.is_not(None), *rows.within(kernel, device))
        .group_by(*keys)
        .order_by(last.desc(), *keys)
    )
    return [
        SetupUse(row.kernel, row.name, Setup(row.version, rows.environment(row)), row.shapes, row.last)
        for row in connection.execute(query)
    ]


def finish_search(connection: sa.Connection, study_id: int, search: str) -> None:
    add_row = rows.upsert(connection, t.searches).values(study_id=study_id, digest=search)
    connection.execute(add_row.on_conflict_do_nothing())


def search_finished(connection: sa.Connection, study_id: int, search: str) -> bool:
    query = sa.select(t.searches.c.study_id).filter_by(study_id=study_id, digest=search)
    return connection.scalar(query) is not None
