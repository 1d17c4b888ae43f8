"""Runs a strategy over a recorded space, so that a search can be judged with no GPU."""

from collections.abc import Mapping, Sequence

from tiletune.autotune.search.strategies import Problem, make_strategy
from tiletune.autotune.values.mappings import Config

Space = Mapping[Config, float | None]
BATCH = 8


def replay(space: Space, strategy: str, budget: int, seed: int, priors: Sequence[Space] = ()) -> float:
    """The optimum over the best latency found with the whole budget; 0 where every trial failed."""
    known = [{config: ms for config, ms in prior.items() if ms is not None} for prior in priors]
    search = make_strategy(strategy, Problem(list(space), budget, seed, priors=known, stop_early=False))
    found = []
    while batch := search.propose(BATCH):
        for config in batch:
            search.observe(config, space[config])
            found.append(space[config])
    return min(filter(None, space.values())) / min(filter(None, found), default=float("inf"))
