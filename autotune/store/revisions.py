"""The counter by which a reader follows the database."""

from collections.abc import Sequence

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store import tables as t

_CURRENT = sa.select(t.counter.c.revision)
_ADVANCE = sa.update(t.counter).values(revision=t.counter.c.revision + 1).returning(t.counter.c.revision)


def current(connection: sa.Connection) -> int:
    return connection.execute(_CURRENT).scalar_one()


def advance(connection: sa.Connection, shape_ids: Sequence[int] = ()) -> None:
    """Mark a change, to these shapes' evidence if any. It must be a transaction's last step.

    The counter's row stays locked until the commit, so revisions become visible in order and a reader
    that has seen one has seen all before it. A sequence would not give that.
    """
    revision = connection.execute(_ADVANCE).scalar_one()
    if shape_ids:
        connection.execute(
            t.shapes.update().where(rows.among(t.shapes.c.id, shape_ids)), {"revision": revision}
        )
