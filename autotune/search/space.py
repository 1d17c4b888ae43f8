"""What a strategy is given, and the bookkeeping that all strategies share."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tiletune.autotune.values.mappings import Config

USUAL_TRIALS = 100


@dataclass(frozen=True)
class SearchSpace:
    """A search over `candidates`; nothing else is ever proposed. No `budget` leaves it to the strategy.

    `first` is tried before anything. `priors` are latencies from other shapes or devices, nearest first.
    `ranking` is the kernel's own cost model, best first.
    """

    candidates: Sequence[Config]
    budget: int | None
    seed: int = 0
    first: Sequence[Config] = ()
    priors: Sequence[Mapping[Config, float]] = ()
    ranking: Sequence[Config] = ()
    is_compiled: Callable[[Config], bool] | None = None
    stop_early: bool = True


class Strategy(ABC):
    """Proposes configurations in batches. All of a batch is observed before the next is asked for."""

    def __init__(self, space: SearchSpace) -> None:
        self.space = space
        self.legal = frozenset(space.candidates)
        self.seen: set[Config] = set()
        self.latencies: dict[Config, float | None] = {}

    def observe(self, config: Config, latency: float | None) -> None:
        """`latency` is None for a failure. A trial from an earlier run counts against the budget too."""
        self.seen.add(config)
        if config in self.legal:
            self.latencies[config] = latency

    def propose(self, count: int) -> list[Config]:
        """At most `count` configurations not seen before. None at all means that the search is over."""
        if self.space.budget is not None:
            count = min(count, self.space.budget - len(self.seen))
        batch = self._take(self.space.first, count)
        if len(batch) < count:
            batch += self._take(self._choose(count - len(batch)), count - len(batch))
        return batch

    @abstractmethod
    def _choose(self, count: int) -> Iterable[Config]:
        """Configurations in order of preference. The first `count` new ones are proposed."""

    def _take(self, configs: Iterable[Config], count: int) -> list[Config]:
        batch = []
        fresh = (config for config in configs if config in self.legal and config not in self.seen)
        for config in itertools.islice(fresh, max(count, 0)):
            self.seen.add(config)
            batch.append(config)
        return batch
