"""Where each shape stands, as the view `v_shapes` says."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store.columns import Moment, Text

ShapeState = Literal["broken", "slower", "unchecked", "stale", "untuned", "current"]


@dataclass(slots=True)
class ShapeRow:
    """A shape on a device, with the winner that is served for it. A gain is a baseline's latency over its."""

    shape_key: str
    kernel: str
    device: str
    simulated: bool
    shape: Mapping[str, Any]
    name: str | None
    state: ShapeState
    stale: bool
    study_id: int
    config: Mapping[str, Any] | None
    latency_us: float | None
    measured_at: datetime | None
    default_us: float | None
    torch_name: str | None
    torch_us: float | None
    gain_over_default: float | None
    gain_over_torch: float | None
    flops: float | None
    bytes: float | None

    def is_in(self, state: ShapeState) -> bool:
        """A shape that is broken, slower or unchecked may be stale as well."""
        return self.stale if state == "stale" else self.state == state


_TYPES: dict[str, Any] = {
    "shape_key": Text(),
    "simulated": sa.Boolean(),
    "stale": sa.Boolean(),
    "measured_at": Moment(),
}
_COLUMNS: list[sa.ColumnClause[Any]] = [
    sa.column(field.name, _TYPES.get(field.name)) for field in fields(ShapeRow)
]
_VIEW = sa.table("v_shapes", *_COLUMNS, sa.column("revision"))
_ALL = sa.select(*_COLUMNS)
# A shape has revision 0 until it first has a winner, so its arrival does not show in the counter.
_CHANGED = _ALL.where(_VIEW.c.revision > sa.bindparam("since")).union_all(_ALL.where(_VIEW.c.revision == 0))
_ONE = _ALL.where(_VIEW.c.shape_key == sa.bindparam("key"))


def changed(connection: sa.Connection, since: int) -> Iterator[ShapeRow]:
    return map(_shape_row, connection.execute(_CHANGED, {"since": since}))


def find(connection: sa.Connection, key: str) -> ShapeRow | None:
    row = connection.execute(_ONE, {"key": key}).first()
    return _shape_row(row) if row else None


def _shape_row(row: sa.Row) -> ShapeRow:
    made = ShapeRow(*row)
    made.shape, made.config = rows.shape(row.shape), rows.config(row.config) if row.config else None
    # Thousands of rows stay in memory, and share a handful of these texts.
    for name in ("kernel", "device", "state", "torch_name"):
        setattr(made, name, (text := getattr(made, name)) and sys.intern(text))
    return made
