"""Reading winners. The cost depends on how many are asked for, never on the number of trials."""

from collections import defaultdict

import sqlalchemy as sa

from tiletune.autotune.store import revisions, rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.stored import Standing, Standings
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Winner

_WINNERS = sa.select(t.studies.c.shape_id, *rows.STUDY, *rows.WORKLOAD, *rows.TRIAL).select_from(
    rows.STUDIES.join(t.winners).join(t.trials, t.trials.c.id == t.winners.c.trial_id)
)


def _winner(row: sa.Row) -> Winner:
    return Winner(rows.study(row), rows.trial(row), rows.workload(row))


def winner(connection: sa.Connection, study_id: int) -> Winner | None:
    row = connection.execute(_WINNERS.where(t.studies.c.id == study_id)).first()
    return _winner(row) if row else None


def changed(connection: sa.Connection, kernel: str | None, since: int) -> Standings:
    wanted = [t.shapes.c.revision > since, *([] if kernel is None else [t.shapes.c.kernel == kernel])]
    winners: dict[int, list[Winner]] = defaultdict(list)
    for row in connection.execute(_WINNERS.where(*wanted)):
        winners[row.shape_id].append(_winner(row))
    withdrawn: dict[int, set[Config]] = defaultdict(set)
    for row in connection.execute(sa.select(t.withdrawals).join(t.shapes).where(*wanted)):
        withdrawn[row.shape_id].add(rows.config(row.config))
    shapes = sa.select(*t.shapes.c["id", "kernel", "shape", "revision"], *rows.DEVICE).join(t.devices)
    items = [
        _standing(row, winners[row.id], withdrawn[row.id])
        for row in connection.execute(shapes.where(*wanted).order_by(t.shapes.c.revision))
    ]
    return Standings(revisions.current(connection), items)


def _standing(row: sa.Row, winners: list[Winner], withdrawn: set[Config]) -> Standing:
    winners.sort(key=lambda each: each.trial.measured_at, reverse=True)
    shape = winners[0].study.shape if winners else rows.shape(row.shape)
    return Standing(row.kernel, rows.device(row), shape, tuple(winners), frozenset(withdrawn))
