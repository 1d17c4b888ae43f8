"""Bayesian optimisation that counts compiles, and ends among the neighbours of the best.

It opens with what won on similar shapes. Then each pick has the most expected gain for its cost, and every
second one is a knob away from the best. A gain among the closing neighbours opens the search again.
"""

from collections.abc import Iterable

import numpy as np

from tiletune.autotune.search.grid import Grid
from tiletune.autotune.search.hints import favourites, hint_axis, hints_of, lessons
from tiletune.autotune.search.space import USUAL_TRIALS, SearchSpace, Strategy
from tiletune.autotune.search.surrogate import Forecast, Surrogate, one_core
from tiletune.autotune.values.mappings import Config

OPENING_TRIALS = 8
# Gains below the noise of a timing are not progress.
LEAST_GAIN = 0.015
# Compiles without progress, after which only the neighbours of the best are tried.
PATIENCE = 20
# What a compiled configuration costs, in compiles: little time, but one of a limited number of trials.
COMPILED_COST = 0.2
CLOSING_TRIALS = 24
LOCAL_EVERY = 2


class Guided(Strategy):
    """Speeds are relative: 1 is the fastest so far, and 0 a failure."""

    def __init__(self, space: SearchSpace) -> None:
        super().__init__(space)
        self.configs = list(dict.fromkeys(space.candidates))
        self.rng = np.random.default_rng(space.seed)
        self.grid = Grid(self.configs)
        self.costs: dict[Config, float] = {}
        self.picks = 0
        with one_core():
            self.hints = hints_of(space, self.grid, self.rng)
        trend = np.stack([np.ones(len(self.configs)), *(2 * (h - h.mean()) for h in self.hints)], axis=1)
        self.model = Surrogate([*self.grid.axes, *map(hint_axis, self.hints[:1])], trend.astype(np.float32))

    def _choose(self, count: int) -> Iterable[Config]:
        untried = np.ones(len(self.configs), bool)
        untried[[self.grid.rows[config] for config in self.seen & self.legal]] = False
        if self.space.budget is None:
            count = min(count, USUAL_TRIALS + CLOSING_TRIALS - self._charged())
        if count <= 0 or not untried.any():
            return []
        costs = self._costs()
        if len(self.latencies) < OPENING_TRIALS or all(v is None for v in self.latencies.values()):
            rows = self._opening(count, untried, costs)
        else:
            with one_core():
                rows = self._informed(count, untried, costs)
        self.costs |= {self.configs[row]: costs[row] for row in rows}
        return [self.configs[row] for row in rows]

    def _charged(self) -> int:
        """Trials that count against the usual limit. Earlier runs never use up the closing ones."""
        return len(self.costs) + min(len(self.latencies.keys() - self.costs.keys()), USUAL_TRIALS)

    def _costs(self) -> np.ndarray:
        if self.space.is_compiled is None:
            return np.ones(len(self.configs))
        return np.where(list(map(self.space.is_compiled, self.configs)), COMPILED_COST, 1.0)

    def _opening(self, count: int, untried: np.ndarray, costs: np.ndarray) -> list[int]:
        """Half of the batch is what did well elsewhere; the rest is drawn by lot, compiled ones first."""
        liked = (self.grid.rows.get(config) for config in favourites(self.space))
        rows = list(dict.fromkeys(row for row in liked if row is not None and untried[row]))
        rows = rows[: (count + 1) // 2]
        untried[rows] = False
        lots = self.rng.random(len(costs))
        if self.hints:
            lots *= np.maximum(np.mean(self.hints, axis=0), 0.01) ** 2
        order = np.lexsort((-lots, costs))
        return rows + order[untried[order]][: count - len(rows)].tolist()

    def _informed(self, count: int, untried: np.ndarray, costs: np.ndarray) -> list[int]:
        forecast, top = self._forecast()
        leader, idle = self._progress()
        if self._is_closing(idle):
            return self._closing(count, untried, costs, forecast, top, leader)
        passed = {config: latency for config, latency in self.latencies.items() if latency is not None}
        around = self.grid.neighbours(self.grid.rows[min(passed, key=passed.__getitem__)])
        rows = []
        for _ in range(min(count, int(untried.sum()))):
            self.picks += 1
            local = untried & around
            allowed = local if self.picks % LOCAL_EVERY == 0 and local.any() else untried
            worth = _expected_gain(forecast.mean - top, forecast.deviation) / costs
            rows.append(int(np.argmax(np.where(allowed, worth, -1))))
            untried[rows[-1]] = False
            forecast.expect(rows[-1])
        return rows

    def _forecast(self) -> tuple[Forecast, float]:
        """The forecast, and the best speed so far on its scale."""
        rows = np.array([self.grid.rows[config] for config in self.latencies])
        latencies = np.array([np.inf if v is None else max(v, 1e-12) for v in self.latencies.values()])
        speeds = latencies.min() / latencies
        # A failure is a cliff, which says little of the slope beside it.
        speeds[speeds == 0] = speeds[speeds > 0].min() * 0.9
        chosen = lessons(speeds, self.rng)
        values = speeds[chosen] - speeds.mean()
        self.model.fit(rows[chosen], values)
        return Forecast(self.model, rows[chosen], values), float(values.max())

    def _progress(self) -> tuple[int, float]:
        """The row that last beat all before it by more than noise, and the compiles spent since."""
        leader, lead, idle = 0, np.inf, 0.0
        for config, latency in self.latencies.items():
            idle += self.costs.get(config, 1.0)
            if latency is not None and latency < lead * (1 - LEAST_GAIN):
                leader, lead, idle = self.grid.rows[config], latency, 0.0
        return leader, idle

    def _is_closing(self, idle: float) -> bool:
        budget = self.space.budget
        if budget is None and len(self.latencies) >= USUAL_TRIALS:
            return True
        return self.space.stop_early and idle >= max(PATIENCE, (budget or 0) / 3)

    def _closing(
        self, count: int, untried: np.ndarray, costs: np.ndarray, forecast: Forecast, top: float, leader: int
    ) -> list[int]:
        """The neighbours that cost nothing, or that might yet be faster."""
        hope = forecast.mean + 2 * forecast.deviation - top
        wanted = (costs < 1) | (hope > LEAST_GAIN) | (self.grid.adjacent(leader) & (hope > -0.1))
        rows = np.flatnonzero(untried & self.grid.neighbours(leader) & wanted)
        return rows[np.argsort(-hope[rows], kind="stable")][:count].tolist()


def _expected_gain(margin: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Expected improvement under a logistic distribution, which has a closed form and forgives surprises."""
    width = 0.55 * deviation
    return width * np.log1p(np.exp(np.clip(margin / width, -60, 60)))
