"""The timings that a winner's gains are measured against."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.values.records import Timing
from tiletune.autotune.values.stored import Baseline

DEFAULT = "default"


def record(
    connection: sa.Connection, study_id: int, timings: Mapping[str, Timing], at: datetime, run: int | None
) -> None:
    save(connection, {(study_id, name): Baseline(timing, at) for name, timing in timings.items()}, run)
    connection.execute(t.winners.update().filter_by(study_id=study_id), for_winner(connection, study_id))


def save(connection: sa.Connection, baselines: Mapping[tuple[int, str], Baseline], run: int | None) -> None:
    """By study id and name. The winners' rows are left to the caller."""
    values = [
        {"study_id": study_id, "name": name, "run_id": run, "measured_at": each.measured_at}
        | {"latency_us": each.timing.latency_us, "spread": each.timing.spread, "timer": each.timing.timer}
        for (study_id, name), each in baselines.items()
    ]
    if values:
        add = rows.upsert(connection, t.baselines)
        changes = {
            column.name: add.excluded[column.name] for column in t.baselines.c if not column.primary_key
        }
        connection.execute(
            add.on_conflict_do_update(index_elements=["study_id", "name"], set_=changes), values
        )


def _timing(row: sa.Row) -> Timing:
    return Timing(row.latency_us, row.spread or 0.0, row.timer)


def of_study(connection: sa.Connection, study_id: int) -> dict[str, Timing]:
    found = connection.execute(sa.select(t.baselines).filter_by(study_id=study_id))
    return {row.name: _timing(row) for row in found}


def by_study(connection: sa.Connection, study_ids: sa.Select) -> dict[int, dict[str, Baseline]]:
    found = defaultdict[int, dict[str, Baseline]](dict)
    for row in rows.many(connection, sa.select(t.baselines).where(t.baselines.c.study_id.in_(study_ids))):
        found[row.study_id][row.name] = Baseline(_timing(row), row.measured_at)
    return found


def for_winner(connection: sa.Connection, study_id: int) -> dict[str, Any]:
    return figures({name: each.latency_us for name, each in of_study(connection, study_id).items()})


def figures(latencies_us: Mapping[str, float]) -> dict[str, Any]:
    """The columns of a winner's row from which its gains follow."""
    latencies = dict(latencies_us)
    default_us = latencies.pop(DEFAULT, None)
    torch_us, torch_name = min(((us, name) for name, us in latencies.items()), default=(None, None))
    return {"default_us": default_us, "torch_name": torch_name, "torch_us": torch_us}
