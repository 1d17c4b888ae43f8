"""Reading what shapes' trials amount to. Of a study with a winner, few trials are read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.values.evidence import ShapeEvidence, StudyTrials, fold
from tiletune.autotune.values.records import Winner

Conditions = Sequence[sa.ColumnElement[bool]]  # on the table of shapes
_STUDIES = sa.select(t.studies.c.id, t.studies.c.shape_id, *rows.STUDY, *rows.WORKLOAD).select_from(
    rows.STUDIES
)
_WINNERS = sa.select(*rows.STUDY, *rows.WORKLOAD, *rows.TRIAL).select_from(
    rows.STUDIES.join(t.winners).join(t.trials, t.trials.c.id == t.winners.c.trial_id)
)


def winner(connection: sa.Connection, study_id: int) -> Winner | None:
    row = connection.execute(_WINNERS.where(t.studies.c.id == study_id)).first()
    return Winner(rows.study(row), rows.trial(row), rows.workload(row)) if row else None


def changed(connection: sa.Connection, since: int, *wanted: sa.ColumnElement[bool]) -> list[ShapeEvidence]:
    """In the order that they changed."""
    chosen = (t.shapes.c.revision > since, *wanted)
    shapes = by_shape(connection, chosen, t.trials.c.id.in_(sa.union_all(*deciding(chosen))))
    return [fold(list(shape.values())) for shape in shapes]


def study_ids(chosen: Conditions) -> sa.Select:
    return sa.select(t.studies.c.id).join(t.shapes).where(*chosen).correlate(None)


def deciding(chosen: Conditions) -> list[sa.Select]:
    """The ids of enough trials for `fold` to say of them what it says of all."""
    ids, shape_ids = study_ids(chosen), sa.select(t.shapes.c.id).where(*chosen).correlate(None)
    has_winner = sa.exists().where(t.winners.c.study_id == t.studies.c.id)
    with_passes = ids.where(~has_winner | t.studies.c.call_signature.is_not(None))
    return [
        sa.select(t.winners.c.trial_id).where(t.winners.c.study_id.in_(ids)),
        sa.select(t.withdrawals.c.trial_id).where(t.withdrawals.c.shape_id.in_(shape_ids)),
        sa.select(t.trials.c.id).where(t.trials.c.study_id.in_(with_passes)).correlate(None),
    ]


def by_shape(
    connection: sa.Connection, chosen: Conditions, wanted: sa.ColumnElement[bool]
) -> Iterator[dict[int, StudyTrials]]:
    """For each shape, its studies by their ids, with the trials that are `wanted`."""
    trials = defaultdict(list)
    for row in rows.many(connection, sa.select(t.trials.c.study_id, *rows.TRIAL).where(wanted)):
        trials[row.study_id].append(rows.trial(row))
    shapes: dict[int, dict[int, StudyTrials]] = defaultdict(dict)
    for row in rows.many(connection, _STUDIES.where(*chosen).order_by(t.shapes.c.revision, t.shapes.c.id)):
        shapes[row.shape_id][row.id] = StudyTrials(
            rows.study(row), trials.pop(row.id, ()), rows.workload(row)
        )
    return iter(shapes.values())
