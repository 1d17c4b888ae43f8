"""Deleting the trials that decide nothing any more: those that passed the screening of an outdated search.

`fold` reads such a trial only where its study has no winner or its kernel no `key`, and those are left alone.
So no asker's answer changes, whatever its kernel version and environment.
"""

import sqlalchemy as sa

from tiletune.autotune.store import revisions, rows, studies
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.database import Database
from tiletune.autotune.values.records import Phase, Status
from tiletune.autotune.values.setups import Setup
from tiletune.autotune.values.stored import Prunable

_STUDIES_A_COMMIT = 100


def _passed_screening(trials: sa.FromClause) -> sa.ColumnElement[bool]:
    # Joined to "", the status is no use to an index, and SQLite takes the one by study.
    return (trials.c.status.concat("") == Status.OK.value) & (trials.c.phase == Phase.SCREEN.value)


def _outdated() -> sa.Select:
    """Studies with a winner whose shape was searched again, later, under the same or the present version."""
    later, won, screened = t.studies.alias(), t.winners.alias(), t.trials.alias()
    is_superseded = (
        sa.exists()
        .where(later.c.shape_id == t.studies.c.shape_id, won.c.study_id == later.c.id)
        .where(won.c.measured_at > t.studies.c.last_trial_at)
        .where((later.c.version == t.studies.c.version) | (later.c.version == t.kernels.c.version))
        .where(sa.exists().where(screened.c.study_id == later.c.id, _passed_screening(screened)))
    )
    is_present = (t.studies.c.version == t.kernels.c.version) & (
        t.studies.c.environment_id == t.devices.c.environment_id
    )
    return (
        sa.select(t.studies.c.id, t.studies.c.shape_id)
        .select_from(rows.STUDIES.join(t.winners).join(t.kernels, t.kernels.c.name == t.shapes.c.kernel))
        .where(t.studies.c.call_signature.is_(None), ~is_present, is_superseded)
    )


def prunable(connection: sa.Connection) -> list[Prunable]:
    keys = (t.shapes.c.kernel, t.devices.c.name, t.studies.c.version, *rows.ENVIRONMENT)
    counts = sa.func.count(t.studies.c.id.distinct()).label("shapes"), sa.func.count().label("trials")
    outdated = _outdated().with_only_columns(t.studies.c.id).correlate(None)
    query = (
        sa.select(*keys, *counts)
        .select_from(rows.STUDIES.join(t.trials, t.trials.c.study_id == t.studies.c.id))
        .where(t.studies.c.id.in_(outdated), _passed_screening(t.trials))
        .group_by(*keys)
        .order_by(*keys)
    )
    return [
        Prunable(row.kernel, row.name, Setup(row.version, rows.environment(row)), row.shapes, row.trials)
        for row in connection.execute(query)
    ]


def prune(database: Database) -> int:
    """In short transactions, so that tuners are not shut out. Gives the number of trials deleted."""
    has_some = sa.exists().where(t.trials.c.study_id == t.studies.c.id, _passed_screening(t.trials))
    with database.reading() as connection:
        found = connection.execute(_outdated().where(has_some)).all()
    deleted = 0
    for start in range(0, len(found), _STUDIES_A_COMMIT):
        batch = found[start : start + _STUDIES_A_COMMIT]
        shape_ids = [row.shape_id for row in batch]
        with database.writing() as connection:
            studies.lock_all(connection, shape_ids)
            # Asked again, since a winner may have been withdrawn meanwhile.
            still = _outdated().where(rows.among(t.studies.c.id, [row.id for row in batch]))
            deleted += _delete(connection, list(connection.scalars(still)))
            revisions.advance(connection, shape_ids)
    return deleted


def _delete(connection: sa.Connection, study_ids: list[int]) -> int:
    of_these = rows.among(t.trials.c.study_id, study_ids)
    deleted = connection.execute(t.trials.delete().where(of_these, _passed_screening(t.trials))).rowcount
    passed = t.trials.c.study_id == t.studies.c.id, t.trials.c.status.concat("") == Status.OK.value
    left = sa.select(sa.func.count()).select_from(t.trials).where(*passed).scalar_subquery()
    connection.execute(t.studies.update().where(rows.among(t.studies.c.id, study_ids)).values(ok=left))
    # A search that is on record as finished would not be made again.
    connection.execute(t.searches.delete().where(rows.among(t.searches.c.study_id, study_ids)))
    return deleted


def compact(database: Database) -> None:
    """Gives a SQLite file's free pages back to the disk. PostgreSQL sees to its own."""
    if database.location.path:
        with database.explaining("shrink"), database.connected(writes=True) as connection:
            for statement in ("PRAGMA temp_store = FILE", "VACUUM", "PRAGMA temp_store = MEMORY"):
                connection.exec_driver_sql(statement)
            connection.commit()
