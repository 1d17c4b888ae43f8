"""One shape's trials by their knobs, and its winners through time."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tiletune.autotune.store.stats.history import ShapeHistory
from tiletune.autotune.store.stats.knobs import value_order
from tiletune.autotune.store.stats.searches import comparable
from tiletune.autotune.store.stats.summaries import evenly
from tiletune.autotune.values.errors import unknown
from tiletune.autotune.values.records import Trial
from tiletune.autotune.values.schema import Schema
from tiletune.service.dashboard import formats
from tiletune.service.dashboard.charts import Axis, Cell, HeatMap, Point, Scatter, Series

MAX_POINTS = 400
_TILE_WORDS = ("block", "tile")


@dataclass(frozen=True)
class Axes:
    """`knobs` are those that took several values. The heat map is `y` by `x`; the curve runs `along`."""

    knobs: list[str]
    y: str | None
    x: str | None
    along: str | None


def choose_axes(
    trials: Sequence[Trial], schema: Schema, y: str | None, x: str | None, along: str | None
) -> Axes:
    """Unless asked for others: the first two knobs named as tiles, and split-K or else the next knob."""
    values: dict[str, set[Any]] = defaultdict(set)
    for trial in trials:
        for knob, value in trial.config.items():
            values[knob].add(value)
    for asked in (y, x, along):
        if asked and asked not in values:
            raise unknown("knob", asked, values)
    knobs = [k for k in formats.in_order(values, schema) if len(values[k]) > 1 or k in (y, x, along)]
    tiles_first = sorted(knobs, key=lambda knob: not any(word in knob.lower() for word in _TILE_WORDS))
    y = y or next((knob for knob in tiles_first if knob != x), None)
    x = x if x and x != y else next((knob for knob in tiles_first if knob != y), None)
    split_first = sorted(tiles_first, key=lambda knob: ("split" not in knob.lower(), knob in (x, y)))
    return Axes(knobs, y, x, along or next(iter(split_first), None))


class Landscape:
    """One trial of each configuration: one that has since failed, in any study, colours no cell."""

    def __init__(
        self,
        trials: Sequence[Trial],
        schema: Schema,
        winner: Mapping[str, Any] | None,
        withdrawn: Container[Any],
    ) -> None:
        self._trials = comparable(trials, withdrawn)
        self._timed = sorted((t for t in self._trials if t.ok and t.latency_us), key=_us)
        self._schema = schema
        self._winner = winner

    def heat_map(self, y: str, x: str) -> HeatMap:
        cells: dict[tuple[Any, Any], list[Trial]] = defaultdict(list)
        for trial in self._trials:
            cells[trial.config.get(y), trial.config.get(x)].append(trial)
        rows, columns = self._values(y), self._values(x)
        grid = [[self._cell(cells[row, column]) for column in columns] for row in rows]
        return HeatMap(_categories(x, columns), _categories(y, rows), grid)

    def curve(self, knob: str) -> Scatter:
        values = self._values(knob)
        places = {value: place for place, value in enumerate(values)}

        def point(trial: Trial) -> Point:
            return Point(places[trial.config.get(knob)], _us(trial), self._notes(trial))

        fastest = {trial.config.get(knob): trial for trial in reversed(self._timed)}
        series = [
            Series("a configuration", "trial", [point(trial) for trial in evenly(self._timed, MAX_POINTS)]),
            Series("the fastest", "best", [point(fastest[value]) for value in values if value in fastest]),
        ]
        return Scatter(knob, _categories(knob, values), Axis("µs"), series)

    def _values(self, knob: str) -> list[Any]:
        return sorted({trial.config.get(knob) for trial in self._trials}, key=value_order)

    def _cell(self, trials: list[Trial]) -> Cell | None:
        if not trials:
            return None
        statuses = Counter(trial.status for trial in trials)
        tally = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
        best = min((trial for trial in trials if trial.ok and trial.latency_us), key=_us, default=None)
        if best is None:
            return Cell(None, statuses.most_common(1)[0][0], [tally], winner=False)
        won = any(trial.config == self._winner for trial in trials)
        slowdown = _us(best) / _us(self._timed[0])
        notes = [*self._notes(best), f"{formats.times(slowdown)} the fastest; {tally}"]
        return Cell(slowdown, formats.digits(_us(best)), notes, won)

    def _notes(self, trial: Trial) -> list[str]:
        return [
            formats.latency(trial.latency_us),
            formats.words(formats.in_order(trial.config, self._schema)),
        ]


def timeline(history: ShapeHistory) -> Scatter | None:
    """None until there are two figures to compare."""
    series = []
    for era in history.studies:
        label = formats.versions(era.environment, era.kernel_version)
        points = [
            Point(
                r.measured_at.isoformat(),
                r.latency_us,
                [f"{formats.latency(r.latency_us)}, {r.phase}", formats.words(r.config), label],
            )
            for r in era.readings
        ]
        series.append(Series(label, "era", points))
    if sum(len(each.points) for each in series) < 2:
        return None
    return Scatter("History", Axis("", "date"), Axis("µs", "linear"), series)


def _categories(knob: str, values: list[Any]) -> Axis:
    return Axis(knob, "linear", [formats.short(value) for value in values])


def _us(trial: Trial) -> float:
    return trial.latency_us or 0.0
