"""The timings that a winner's gains are measured against."""

from collections.abc import Mapping
from dataclasses import asdict
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.values.records import Timing

DEFAULT = "default"


def record(
    connection: sa.Connection, study_id: int, timings: Mapping[str, Timing], at: datetime, run: int | None
) -> None:
    for name, timing in timings.items():
        values = {**asdict(timing), "measured_at": at, "run_id": run}
        save = rows.upsert(connection, t.baselines).values(study_id=study_id, name=name, **values)
        connection.execute(save.on_conflict_do_update(index_elements=["study_id", "name"], set_=values))
    connection.execute(t.winners.update().filter_by(study_id=study_id), for_winner(connection, study_id))


def timing(row: sa.Row) -> Timing:
    return Timing(row.latency_us, row.spread or 0.0, row.timer)


def of_study(connection: sa.Connection, study_id: int) -> dict[str, Timing]:
    found = connection.execute(sa.select(t.baselines).filter_by(study_id=study_id))
    return {row.name: timing(row) for row in found}


def for_winner(connection: sa.Connection, study_id: int) -> dict[str, Any]:
    """The columns of a winner's row from which its gains follow."""
    latencies = {name: each.latency_us for name, each in of_study(connection, study_id).items()}
    default_us = latencies.pop(DEFAULT, None)
    torch_us, torch_name = min(((us, name) for name, us in latencies.items()), default=(None, None))
    return {"default_us": default_us, "torch_name": torch_name, "torch_us": torch_us}
