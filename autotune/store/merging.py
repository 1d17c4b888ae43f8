"""Merging a snapshot. What was measured later has the last word, whichever side it comes from."""

from collections.abc import Iterable
from datetime import datetime
from itertools import groupby

import sqlalchemy as sa

from tiletune.autotune.store import baselines, registry, revisions, rows, studies, trials, winners
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.database import Database
from tiletune.autotune.values.records import Trial
from tiletune.autotune.values.stored import Merged, Snapshot, StoredDevice, StoredKernel, StudyRecord


def merge(database: Database, snapshot: Snapshot) -> Merged:
    """One transaction for each shape, so that a large import does not shut the tuners out."""
    _merge_registry(database, snapshot)
    added = crowned = 0
    for _, records in groupby(snapshot.studies, lambda r: (r.study.kernel, r.study.device, r.study.shape)):
        with database.writing() as connection:
            merged = _merge_shape(connection, records)
        added, crowned = added + merged.trials, crowned + merged.winners
    return Merged(added, crowned)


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


def _merge_shape(connection: sa.Connection, records: Iterable[StudyRecord]) -> Merged:
    new: dict[int, Trial] = {}
    changed = False
    for record in records:
        ids, new_device = studies.add(connection, record.study)
        studies.lock(connection, ids.shape)
        changed |= studies.describe(connection, ids.study, record.workload, overwrite=False) or new_device
        changed |= _merge_baselines(connection, ids.study, record)
        for search in record.searches:
            studies.finish_search(connection, ids.study, search)
        new |= trials.append(connection, ids.study, record.study.kernel, record.trials, None)
    if new:
        winners.derive(connection, ids.shape)
    crowned = winners.trial_ids(connection, ids.shape) & new.keys()
    if new or changed:
        revisions.advance(connection, [ids.shape])
    return Merged(len(new), len(crowned))


def _merge_baselines(connection: sa.Connection, study_id: int, record: StudyRecord) -> bool:
    """Whether any of theirs was taken."""
    found = connection.execute(sa.select(t.baselines).filter_by(study_id=study_id))
    ours: dict[str, datetime] = {row.name: row.measured_at for row in found}
    later = {n: b for n, b in record.baselines.items() if n not in ours or b.measured_at > ours[n]}
    for name, theirs in later.items():
        baselines.record(connection, study_id, {name: theirs.timing}, theirs.measured_at, None)
    return bool(later)
