"""The counter by which a reader follows the database."""

import secrets
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store import tables as t

_MARKS_KEPT = 4096
_CURRENT = sa.select(t.counter.c.revision)
_ADVANCE = sa.update(t.counter).values(revision=t.counter.c.revision + 1).returning(t.counter.c.revision)
_LATEST = sa.select(t.counter.c.revision, t.marks.c.mark).outerjoin(
    t.marks, t.marks.c.slot == t.counter.c.revision % _MARKS_KEPT
)
_MARK = sa.select(t.marks.c.mark).where(t.marks.c.slot == sa.bindparam("slot"))
_SET_MARK = sa.text(
    "INSERT INTO marks (slot, mark) VALUES (:slot, :mark) ON CONFLICT (slot) DO UPDATE SET mark = :mark"
)


class Position(NamedTuple):
    """How far a reader has read. The mark tells this database's revision 7 from any other's."""

    revision: int = 0
    mark: Hashable = None


class News(NamedTuple):
    """Shapes with a revision after `since` are news. Where it is 0, all that the reader holds is void."""

    since: int
    position: Position


def current(connection: sa.Connection) -> int:
    return connection.execute(_CURRENT).scalar_one()


def follow(connection: sa.Connection, known: Position) -> News:
    """A reader starts again if the database was replaced or restored, or if it has fallen far behind."""
    if not _has_marks(connection):  # an older schema, opened read-only: only the file can tell
        position = Position(current(connection), connection.info.get("stamp"))
        goes_on = position.mark == known.mark and position.revision >= known.revision
    else:
        position = Position(*connection.execute(_LATEST).one())
        goes_on = position == known or (
            known.mark is not None
            and position.revision > known.revision
            and connection.scalar(_MARK, {"slot": known.revision % _MARKS_KEPT}) == known.mark
        )
    return News(known.revision if goes_on else 0, position)


def advance(connection: sa.Connection, shape_ids: Sequence[int] = ()) -> None:
    """Mark a change, to these shapes' evidence if any. It must be a transaction's last step.

    The counter's row stays locked until the commit, so revisions become visible in order and a reader
    that has seen one has seen all before it. A sequence would not give that.
    """
    revision = connection.execute(_ADVANCE).scalar_one()
    if _has_marks(connection):
        connection.execute(_SET_MARK, {"slot": revision % _MARKS_KEPT, "mark": secrets.randbits(63)})
    if shape_ids:
        connection.execute(
            t.shapes.update().where(rows.among(t.shapes.c.id, shape_ids)), {"revision": revision}
        )


def _has_marks(connection: sa.Connection) -> bool:
    if not connection.info.get("has_marks"):
        connection.info["has_marks"] = sa.inspect(connection).has_table(t.marks.name)
    return connection.info["has_marks"]
