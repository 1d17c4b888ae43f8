"""The strategies by name."""

import itertools
import random
from collections.abc import Callable, Iterable

from tiletune.autotune.search.space import USUAL_TRIALS
from tiletune.autotune.search.space import SearchSpace as SearchSpace
from tiletune.autotune.search.space import Strategy as Strategy
from tiletune.autotune.values.errors import unknown
from tiletune.autotune.values.mappings import Config

# Two batches: a model would have learnt nothing before the space ran out.
SMALL_SPACE = 32


class Exhaustive(Strategy):
    def _choose(self, count: int) -> Iterable[Config]:
        return self.space.candidates


class Random(Strategy):
    def __init__(self, space: SearchSpace) -> None:
        super().__init__(space)
        self.order = random.Random(space.seed).sample(space.candidates, len(space.candidates))

    def _choose(self, count: int) -> Iterable[Config]:
        if self.space.budget is None:
            count = min(count, max(USUAL_TRIALS - len(self.seen & self.legal), 0))
        return itertools.islice((config for config in self.order if config not in self.seen), count)


def _guided(space: SearchSpace) -> Strategy:
    size = len(space.candidates)
    if size <= SMALL_SPACE and (space.budget is None or space.budget >= size):
        return Exhaustive(space)
    from tiletune.autotune.search.guided import Guided  # brings numpy, which a small space does not need

    return Guided(space)


STRATEGIES: dict[str, Callable[[SearchSpace], Strategy]] = {
    "guided": _guided,
    "random": Random,
    "exhaustive": Exhaustive,
}


def make_strategy(name: str, space: SearchSpace) -> Strategy:
    if name not in STRATEGIES:
        raise unknown("strategy", name, STRATEGIES)
    return STRATEGIES[name](space)
