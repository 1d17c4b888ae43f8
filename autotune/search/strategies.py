"""The strategies by name."""

import itertools
import random
from collections.abc import Callable, Iterable

from tiletune.autotune.search.problem import USUAL_TRIALS
from tiletune.autotune.search.problem import Problem as Problem
from tiletune.autotune.search.problem import Strategy as Strategy
from tiletune.autotune.values.errors import unknown
from tiletune.autotune.values.mappings import Config

# Two batches: a model would have learnt nothing before the space ran out.
SMALL_SPACE = 32


class Exhaustive(Strategy):
    def _choose(self, count: int) -> Iterable[Config]:
        return self.problem.candidates


class Random(Strategy):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.order = random.Random(problem.seed).sample(problem.candidates, len(problem.candidates))

    def _choose(self, count: int) -> Iterable[Config]:
        if self.problem.budget is None:
            count = min(count, max(USUAL_TRIALS - len(self.seen & self.legal), 0))
        return itertools.islice((config for config in self.order if config not in self.seen), count)


def _guided(problem: Problem) -> Strategy:
    size = len(problem.candidates)
    if size <= SMALL_SPACE and (problem.budget is None or problem.budget >= size):
        return Exhaustive(problem)
    from tiletune.autotune.search.guided import Guided  # brings numpy, which a small space does not need

    return Guided(problem)


STRATEGIES: dict[str, Callable[[Problem], Strategy]] = {
    "guided": _guided,
    "random": Random,
    "exhaustive": Exhaustive,
}


def make_strategy(name: str, problem: Problem) -> Strategy:
    if name not in STRATEGIES:
        raise unknown("strategy", name, STRATEGIES)
    return STRATEGIES[name](problem)
