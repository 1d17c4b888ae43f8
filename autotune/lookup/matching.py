"""The rules that pick one winner for a question."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tiletune.autotune.lookup.index import Arrangement, Shelf
from tiletune.autotune.lookup.neighbours import TIE, apart
from tiletune.autotune.store.stored import Standing
from tiletune.autotune.values.answer import Answer
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Environment, Winner
from tiletune.autotune.values.releases import is_release
from tiletune.autotune.values.schema import Schema

MAX_DISTANCE = 3.0
# The built-in kernels' defaults come from a cost model, which beats a winner from further away.
MAX_SHIPPED_DISTANCE = 1.0


@dataclass(frozen=True, slots=True)
class Present:
    """What a winner must have been measured under, not to be stale. What is None is not known.

    `triton`, a version or the start of one, is for an asker who knows nothing else of the environment.
    """

    version: Callable[[], str | None]
    environment: Environment | None
    triton: str | None = None

    def is_stale(self, winner: Winner) -> bool:
        then, now = winner.study.environment, self.environment
        if self.triton is not None:
            if not is_release(then.triton, self.triton):
                return True
        elif now and (then.triton, then.torch, then.driver) != (now.triton, now.torch, now.driver):
            return True
        return self.version() not in (None, winner.study.version)

    def preferred(self, winners: Iterable[Winner]) -> Winner | None:
        """One that is not stale, then the newest. The uid breaks a tie alike in every process."""
        return max(
            winners, key=lambda w: (not self.is_stale(w), w.trial.measured_at, w.trial.uid), default=None
        )


@dataclass(frozen=True, slots=True)
class Matcher:
    """One kernel on one device. `exact_only` leaves out nearest and stale answers."""

    schema: Schema
    present: Present
    own: Shelf | None
    shipped: Callable[[], Shelf | None]
    exact_only: bool = False

    def by_signature(self, signature: str) -> Answer | None:
        winners = _winners(self.own.signed(signature) if self.own else ())
        winner = self.present.preferred(w for w in winners if w.workload.call_signature == signature)
        return self._exact_answer(winner.study.shape, winner) if winner else None

    def by_shape(self, shape: Shape) -> Answer | None:
        own = self.own.arranged(self.schema) if self.own else None
        if answer := own and self._exact(shape, own, own):
            return answer
        shelf = self.shipped()
        shipped = shelf.arranged(self.schema) if shelf else None
        if answer := shipped and self._exact(shape, shipped, own):
            return answer
        if self.exact_only:
            return None
        answer = self._nearest(shape, own, own, MAX_DISTANCE) if own else None
        # A shipped winner must be strictly nearer to displace the user's own.
        limit = min(MAX_SHIPPED_DISTANCE, answer.distance - 2 * TIE) if answer else MAX_SHIPPED_DISTANCE
        return (self._nearest(shape, shipped, own, limit) if shipped else None) or answer

    def _exact(self, shape: Shape, source: Arrangement, own: Arrangement | None) -> Answer | None:
        standings: Iterable[Standing] = source.alike(shape)
        if not standings:
            return None
        verdicts: Iterable[Standing] = own.alike(shape) if own else ()
        if not source.layout.hidden.isdisjoint(shape):
            standings = [s for s in standings if s.shape == shape]
            verdicts = [s for s in verdicts if s.shape == shape]
        barred = {config for standing in verdicts for config in standing.withdrawn}
        winner = self.present.preferred(w for w in _winners(standings) if w.trial.config not in barred)
        return self._exact_answer(shape, winner) if winner else None

    def _exact_answer(self, shape: Shape, winner: Winner) -> Answer | None:
        stale = self.present.is_stale(winner)
        return None if stale and self.exact_only else Answer(shape, winner, stale=stale)

    def _nearest(
        self, shape: Shape, source: Arrangement, own: Arrangement | None, limit: float
    ) -> Answer | None:
        # What failed on the shape asked must not come back from a neighbour.
        verdicts = dict.fromkeys(own.withdrawn(shape) if own else (), False)

        def may_serve(winner: Winner) -> bool:
            config = winner.trial.config
            if config not in verdicts:
                verdicts[config] = self._is_legal(config, shape)
            return verdicts[config] and not (
                winner.shipped and own and config in own.withdrawn(winner.study.shape)
            )

        region, here = source.layout.locate(shape)
        for ring in source.around(region, here, limit):
            if winner := self.present.preferred(filter(may_serve, _winners(ring))):
                distance = round(apart(here, source.layout.locate(winner.study.shape)[1]), 9)
                return Answer(shape, winner, "nearest", distance, self.present.is_stale(winner))
        return None

    def _is_legal(self, config: Config, shape: Shape) -> bool:
        try:
            return config.keys() <= self.schema.space.keys() and self.schema.allows(config, shape)
        except KeyError:  # a winner of an older version, without a knob that `where` now reads
            return False


def _winners(standings: Iterable[Standing]) -> list[Winner]:
    return [winner for standing in standings for winner in standing.winners]
