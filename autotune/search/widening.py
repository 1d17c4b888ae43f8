"""A search over a sample of a large space, which grows by the neighbours of each new best."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tiletune.autotune.search.space import SearchSpace, Strategy
from tiletune.autotune.values.mappings import Config


class Widening(Strategy):
    """`around` gives those that are legal among some configurations and the neighbours of the first."""

    def __init__(
        self,
        space: SearchSpace,
        make: Callable[[SearchSpace], Strategy],
        around: Callable[[Sequence[Config]], list[Config]],
    ) -> None:
        favourites = [min(prior, key=prior.__getitem__) for prior in space.priors if prior]
        hinted = [*favourites, *space.first, *(config for prior in space.priors for config in prior)]
        super().__init__(_with(space, around(hinted) if hinted else ()))
        self._make, self._around = make, around
        self._search: Strategy | None = None
        self._best: Config | None = None

    def observe(self, config: Config, latency: float | None) -> None:
        super().observe(config, latency)
        if self._search:
            self._search.observe(config, latency)

    def _choose(self, count: int) -> Iterable[Config]:
        passed = {config: latency for config, latency in self.latencies.items() if latency is not None}
        best = min(passed, key=passed.__getitem__, default=None)
        if self._search is None or best != self._best:
            self.space = _with(self.space, self._around([best]) if best else ())
            self.legal, self._best = frozenset(self.space.candidates), best
            self._search = self._make(replace(self.space, first=()))
            for config, latency in self.latencies.items():
                self._search.observe(config, latency)
        self._search.seen |= self.seen
        return self._search.propose(count)


def _with(space: SearchSpace, more: Iterable[Config]) -> SearchSpace:
    return replace(space, candidates=list(dict.fromkeys([*space.candidates, *more])))
