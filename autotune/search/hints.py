"""What other shapes, other devices and the kernel's cost model say of each row before any trial."""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from tiletune.autotune.search.grid import Grid, KnobAxis, squared_gaps
from tiletune.autotune.search.space import SearchSpace
from tiletune.autotune.search.surrogate import Forecast, Surrogate
from tiletune.autotune.values.mappings import Config

MAX_PRIORS = 4
MAX_LESSONS = 160
_LEVELS = 16


def hints_of(space: SearchSpace, grid: Grid, rng: np.random.Generator) -> list[np.ndarray]:
    """Guesses at each row's speed, with 1 for the fastest; the most trusted first."""
    guesses = (_from_prior(prior, grid, rng) for prior in space.priors)
    hints = list(itertools.islice((guess for guess in guesses if guess is not None), MAX_PRIORS))
    if ranked := [grid.rows[config] for config in space.ranking if config in grid.rows]:
        hints.append(np.zeros(len(grid.rows)))
        hints[-1][ranked] = np.linspace(1, 0, len(ranked), endpoint=False) ** 2
    return hints


def favourites(space: SearchSpace) -> Iterable[Config]:
    """The winners of the nearest priors and of the cost model, then their runners-up, and so on."""
    legal = set(space.candidates)
    orders = [sorted(filter(legal.__contains__, prior), key=prior.__getitem__) for prior in space.priors]
    orders = [*[order for order in orders if order][:MAX_PRIORS], list(space.ranking)]
    return (config for rank in itertools.zip_longest(*orders) for config in rank if config is not None)


def hint_axis(hint: np.ndarray) -> KnobAxis:
    """A hint as one more knob: rows that were alike elsewhere are probably alike here."""
    codes = np.rint(np.clip(hint, 0, 1) * _LEVELS).astype(int)
    return KnobAxis(codes, (squared_gaps(np.linspace(0, 3, _LEVELS + 1)),), ordered=True)


def lessons(speeds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Which trials to learn from, as the cost is cubic in their number: the fastest, and some of the rest."""
    order = np.argsort(-speeds, kind="stable")
    half = MAX_LESSONS // 2
    return np.concatenate([order[:half], rng.permutation(order[half:])[:half]])


def _from_prior(prior: Mapping[Config, float], grid: Grid, rng: np.random.Generator) -> np.ndarray | None:
    known = {grid.rows[config]: latency for config, latency in prior.items() if config in grid.rows}
    if len(known) < 2:
        return None
    rows, latencies = np.array(list(known)), np.maximum(list(known.values()), 1e-12)
    speeds = latencies.min() / latencies
    hint = np.zeros(len(grid.rows))
    if len(rows) < len(hint):
        chosen = lessons(speeds, rng)
        model = Surrogate(grid.axes, np.ones((len(hint), 1), np.float32))
        model.fit(rows[chosen], speeds[chosen] - speeds.mean())
        hint += Forecast(model, rows[chosen], speeds[chosen] - speeds.mean()).mean + speeds.mean()
    hint[rows] = speeds
    return hint
