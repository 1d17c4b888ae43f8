"""Merging a snapshot. What was measured later has the last word, whichever side it comes from."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from itertools import groupby

import sqlalchemy as sa

from tiletune.autotune.store import baselines, registry, revisions, rows, studies, trials, winners
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.database import Database
from tiletune.autotune.store.stored import Merged, Snapshot, StoredDevice, StudyRecord
from tiletune.autotune.store.studies import StudyIds
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Status, Trial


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
            target = connection.scalar(sa.select(t.kernels.c.target).filter_by(name=name))
            wanted = target is None or _is_later(connection, records, t.shapes.c.kernel == name)
            schema = replace(theirs.schema, target=target or "")
            if wanted and registry.save_kernel(connection, schema, theirs.version):
                revisions.advance(connection)
    for stored in snapshot.devices:
        with database.writing() as connection:
            _merge_device(
                connection, stored, [r for r in snapshot.studies if r.study.device == stored.device]
            )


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
    crowned, changed = set(), False
    for record in records:
        ids, new_device = studies.add(connection, record.study)
        studies.lock(connection, ids.shape)
        changed |= studies.describe(connection, ids.study, record.workload, overwrite=False) or new_device
        changed |= _merge_baselines(connection, ids.study, record)
        for search in record.searches:
            studies.finish_search(connection, ids.study, search)
        added = trials.append(connection, ids.study, record.study.kernel, record.trials, None)
        crowned |= _adopt_winner(connection, ids, record.winner, added)
        new |= added
    if new:
        _settle(connection, ids.shape, {trial.config for trial in new.values()})
        crowned &= {row.trial_id for row in _winners(connection, ids.shape)}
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


def _adopt_winner(
    connection: sa.Connection, ids: StudyIds, winner: Trial | None, added: Mapping[int, Trial]
) -> set[int]:
    """The id of their winner, if it is crowned. A trial that was known before has had its turn."""
    trial_id = next((trial_id for trial_id, trial in added.items() if trial == winner), None)
    ours = connection.scalar(sa.select(t.winners.c.measured_at).filter_by(study_id=ids.study))
    if winner is None or trial_id is None or (ours and ours >= winner.measured_at):
        return set()
    winners.crown(connection, ids.study, trial_id, winner)
    return {trial_id}


def _winners(connection: sa.Connection, shape_id: int) -> list[sa.Row]:
    query = sa.select(t.winners).join(t.studies).where(t.studies.c.shape_id == shape_id)
    return list(connection.execute(query))


def _settle(connection: sa.Connection, shape_id: int, configs: set[Config]) -> None:
    """Judge these configurations again, from both sides' trials in the order that they were measured."""
    query = (
        sa.select(t.trials)
        .join(t.studies)
        .where(t.studies.c.shape_id == shape_id)
        .where((t.trials.c.status != Status.OK) | (t.trials.c.phase != Phase.SCREEN))
        .order_by(t.trials.c.measured_at, t.trials.c.id)
    )
    current = _winners(connection, shape_id)
    barred_by: dict[Config, int | None] = {}
    for row in connection.execute(query).all():
        trial = rows.trial(row)
        if trial.config not in configs:
            continue
        if trial.ok or winners.withdraws(trial):
            barred_by[trial.config] = None if trial.ok else row.id
        for winner in current:
            failed_since = (
                not trial.ok and row.config == winner.config and row.measured_at >= winner.measured_at
            )
            if failed_since and (winners.withdraws(trial) or row.study_id == winner.study_id):
                winners.depose(connection, winner.study_id, trial.config)
    for config, trial_id in barred_by.items():
        if trial_id is None:
            winners.reinstate(connection, shape_id, config)
        else:
            winners.withdraw(connection, shape_id, trial_id, config)
