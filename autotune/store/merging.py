"""Merging a snapshot. What was measured later has the last word, whichever side it comes from."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from itertools import groupby

import sqlalchemy as sa

from tiletune.autotune.store import baselines, registry, revisions, rows, studies, trials, winners
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.database import Database
from tiletune.autotune.values.records import Workload
from tiletune.autotune.values.stored import (
    Baseline,
    Merged,
    Snapshot,
    StoredDevice,
    StoredKernel,
    StudyRecord,
)

_TRIALS_A_BATCH = 10_000
# SQLite keeps no queue of writers. One that waits tries again every 0.1 s, and gets in only at a pause.
_TURN_S, _PAUSE_S = 2.0, 0.11


def merge(database: Database, snapshot: Snapshot) -> Merged:
    """In short transactions of whole shapes, so that a large import does not shut the tuners out."""
    _merge_registry(database, snapshot)
    added = crowned = 0
    locked_s = 0.0
    for records in _batches(snapshot.studies):
        if locked_s > _TURN_S:
            time.sleep(_PAUSE_S)
            locked_s = 0.0
        started = time.monotonic()
        with database.writing() as connection:
            merged = _merge_shapes(connection, records)
        added, crowned = added + merged.trials, crowned + merged.winners
        locked_s += time.monotonic() - started
    return Merged(added, crowned)


def _batches(records: Iterable[StudyRecord]) -> Iterator[list[StudyRecord]]:
    batch, size = list[StudyRecord](), 0
    for _, of_shape in groupby(records, lambda r: (r.study.kernel, r.study.device, r.study.shape)):
        for record in of_shape:
            batch.append(record)
            size += len(record.trials)
        if len(batch) >= winners.SHAPES_A_BATCH or size >= _TRIALS_A_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _merge_registry(database: Database, snapshot: Snapshot) -> None:
    """A kernel's latest version and a device's last environment are those of the side with the last trial."""
    for name, theirs in snapshot.kernels.items():
        records = [record for record in snapshot.studies if record.study.kernel == name]
        with database.writing() as connection:
            if ours := registry.kernels(connection, name).get(name):
                theirs = _placed(theirs, ours)
                is_later = _is_later(connection, records, t.shapes.c.kernel == name)
                theirs = theirs if is_later else ours.after(theirs)
            if registry.save_kernel(connection, theirs):
                revisions.advance(connection)
    for stored in snapshot.devices:
        with database.writing() as connection:
            _merge_device(
                connection, stored, [r for r in snapshot.studies if r.study.device == stored.device]
            )


def _placed(theirs: StoredKernel, ours: StoredKernel) -> StoredKernel:
    """No path travels, so a kernel stays where this machine last saw it."""
    return theirs.with_targets(lambda version: ours.versions.get(version, ours.schema).target)


def _merge_device(connection: sa.Connection, theirs: StoredDevice, records: list[StudyRecord]) -> None:
    ours = next((stored for stored in registry.devices(connection) if stored.device == theirs.device), None)
    same_device = sa.and_(*(column == getattr(theirs.device, column.name) for column in rows.DEVICE))
    wanted = ours is None or _is_later(connection, records, same_device)
    changed = wanted and registry.note_device(connection, theirs.device, theirs.environment)
    if theirs.limits and not (ours and ours.limits):
        registry.record_limits(connection, theirs.device, theirs.limits)
    if changed:
        revisions.advance(connection)


def _is_later(connection: sa.Connection, records: list[StudyRecord], scope: sa.ColumnElement[bool]) -> bool:
    theirs = max((trial.measured_at for record in records for trial in record.trials), default=None)
    ours = connection.scalar(
        sa.select(sa.func.max(t.studies.c.last_trial_at)).select_from(rows.STUDIES).where(scope)
    )
    return theirs is not None and (ours is None or theirs > ours)


def _merge_shapes(connection: sa.Connection, records: Sequence[StudyRecord]) -> Merged:
    ids = studies.add_all(connection, [record.study for record in records])
    theirs = [(each.study, record) for each, record in zip(ids, records, strict=True)]
    changed = _merge_workloads(connection, theirs) | _merge_baselines(connection, theirs)
    if searches := [{"study_id": i, "digest": search} for i, record in theirs for search in record.searches]:
        connection.execute(rows.upsert(connection, t.searches).on_conflict_do_nothing(), searches)
    new = trials.append(connection, [trials.Addition(i, r.study.kernel, r.trials) for i, r in theirs], None)
    uids = {trial.uid for of_study in new.values() for trial in of_study}
    crowned = set[str]()
    if shape_ids := sorted({each.shape for each in ids if each.study in changed or each.study in new}):
        crowned = winners.derive_anew(connection, shape_ids) & uids
        revisions.advance(connection, shape_ids)
    return Merged(len(uids), len(crowned))


def _merge_workloads(connection: sa.Connection, theirs: Sequence[tuple[int, StudyRecord]]) -> set[int]:
    """Only what we do not know is taken. Gives the ids of the studies that changed."""
    query = sa.select(t.studies.c.id, *rows.WORKLOAD).where(
        rows.among(t.studies.c.id, [i for i, _ in theirs])
    )
    ours = {study_id: facts for study_id, *facts in connection.execute(query)}
    names, changes = [field.name for field in fields(Workload)], {}
    for study_id, record in theirs:
        known = zip(names, ours[study_id], strict=True)
        facts = {name: getattr(record.workload, name) if fact is None else fact for name, fact in known}
        if [*facts.values()] != ours[study_id]:
            ours[study_id], changes[study_id] = [*facts.values()], {"study": study_id, **facts}
    if changes:
        connection.execute(
            t.studies.update().where(t.studies.c.id == sa.bindparam("study")), [*changes.values()]
        )
    return set(changes)


def _merge_baselines(connection: sa.Connection, theirs: Sequence[tuple[int, StudyRecord]]) -> set[int]:
    """Gives the ids of the studies that changed."""
    query = sa.select(*t.baselines.c["study_id", "name", "measured_at"])
    found = connection.execute(query.where(rows.among(t.baselines.c.study_id, [i for i, _ in theirs])))
    ours = {(study_id, name): at for study_id, name, at in found}
    later: dict[tuple[int, str], Baseline] = {}
    for study_id, record in theirs:
        for name, baseline in record.baselines.items():
            if (study_id, name) not in ours or baseline.measured_at > ours[study_id, name]:
                later[study_id, name], ours[study_id, name] = baseline, baseline.measured_at
    baselines.save(connection, later, None)
    return {study_id for study_id, _ in later}
