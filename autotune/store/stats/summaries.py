"""Every shape's winner and state, kept in memory: joining ten thousand in SQL is too slow for a page."""

import functools
import math
import operator
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, TypeVar

import sqlalchemy as sa

from tiletune.autotune.store import revisions
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.database import Database
from tiletune.autotune.store.stats import shapes
from tiletune.autotune.store.stats.shapes import ShapeRow, ShapeState
from tiletune.autotune.values.records import Status

T = TypeVar("T")
SortKey = Literal["newest", "latency", "-latency", "gain", "-gain", "torch", "-torch"]
_COLUMNS = {
    "newest": "measured_at",
    "latency": "latency_us",
    "gain": "gain_over_default",
    "torch": "gain_over_torch",
}
_VERSIONS = sa.select(t.kernels.c.name, t.kernels.c.version)
_ENVIRONMENTS = sa.select(t.devices.c.id, t.devices.c.environment_id)
_FAULTS = (
    sa.select(sa.func.count(), sa.func.max(t.trials.c.id))
    .join(t.withdrawals, t.withdrawals.c.trial_id == t.trials.c.id)
    .where(t.trials.c.status.in_([Status.WRONG, Status.CRASHED]))
)


@dataclass(frozen=True, slots=True)
class Summary:
    """One kernel on one device. The gains are geometric means over the shapes that have the baseline."""

    kernel: str
    device: str
    simulated: bool
    shapes: int
    tuned: int
    stale: int
    slower: int
    broken: int
    unchecked: int
    untuned: int
    gain_over_default: float | None
    gain_over_torch: float | None
    peers: list[str]
    measured_at: datetime | None


@dataclass(frozen=True)
class KernelShapes:
    """One kernel's shapes on one device, by their keys. A change makes a new group, so none needs a lock."""

    shapes: Mapping[str, ShapeRow]

    @functools.cached_property
    def summary(self) -> Summary:
        rows = list(self.shapes.values())
        states = Counter([row.state for row in rows])
        measured = [row.measured_at for row in rows if row.measured_at]
        return Summary(
            kernel=rows[0].kernel,
            device=rows[0].device,
            simulated=rows[0].simulated,
            shapes=len(rows),
            tuned=len(measured),
            stale=sum([row.stale for row in rows]),
            slower=states["slower"],
            broken=states["broken"],
            unchecked=states["unchecked"],
            untuned=states["untuned"],
            gain_over_default=geometric_mean([row.gain_over_default for row in rows]),
            gain_over_torch=geometric_mean([row.gain_over_torch for row in rows]),
            peers=sorted({row.torch_name for row in rows if row.torch_name and row.gain_over_torch}),
            measured_at=max(measured, default=None),
        )


class ShapeSummaries:
    """Follows a store by its revision: each call reads what has changed, so no figure is ever behind."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._groups: dict[tuple[str, str], KernelShapes] = {}
        self._position = revisions.Position()
        self._present: set[tuple[Any, ...]] = set()

    def groups(self, kernel: str | None = None, device: str | None = None) -> list[KernelShapes]:
        """By device, then by kernel."""
        with self._lock, self._database.reading() as connection:
            self._catch_up(connection)
            found = sorted(self._groups.items())
        return [group for (place, name), group in found if device in (None, place) and kernel in (None, name)]

    def _catch_up(self, connection: sa.Connection) -> None:
        since, position = revisions.follow(connection, self._position)
        queries = _VERSIONS, _ENVIRONMENTS, _FAULTS
        present = {(index, *row) for index, query in enumerate(queries) for row in connection.execute(query)}
        # Each of those can change what is stale or served for a shape without touching it.
        if not since or not self._present <= present:
            self._groups, since = {}, 0
        news: dict[tuple[str, str], dict[str, ShapeRow]] = defaultdict(dict)
        for row in shapes.changed(connection, since):
            news[row.device, row.kernel][row.shape_key] = row
        for place, rows in news.items():
            known = self._groups[place].shapes if place in self._groups else {}
            if not rows.items() <= known.items():
                self._groups[place] = KernelShapes({**known, **rows})
        self._position, self._present = position, present


def select(groups: Iterable[KernelShapes], state: ShapeState | None = None) -> list[ShapeRow]:
    return [row for group in groups for row in group.shapes.values() if not state or row.is_in(state)]


def ordered(rows: Iterable[ShapeRow], order: SortKey) -> list[ShapeRow]:
    """Shapes without the figure come last. Ties go by study, so that every process pages alike."""
    figure = operator.attrgetter(_COLUMNS[order.removeprefix("-")])
    rows = sorted(rows, key=operator.attrgetter("study_id"))
    known = [row for row in rows if figure(row) is not None]
    known.sort(key=figure, reverse=order == "newest" or order.startswith("-"))
    return known if len(known) == len(rows) else known + [row for row in rows if figure(row) is None]


def evenly(items: Sequence[T], most: int) -> list[T]:
    """At most `most` items, evenly spaced, with the first and the last among them."""
    if len(items) <= most:
        return list(items)
    return [items[step * (len(items) - 1) // (most - 1)] for step in range(most)]


def geometric_mean(values: Iterable[float | None]) -> float | None:
    logs = [math.log(value) for value in values if value]
    return math.exp(math.fsum(logs) / len(logs)) if logs else None
