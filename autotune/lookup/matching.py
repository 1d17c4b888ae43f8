"""The rules that pick one winner for a question."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tiletune.autotune.lookup.index import KernelWinners, ShapeIndex
from tiletune.autotune.lookup.neighbours import TIE, apart
from tiletune.autotune.values.answer import Answer
from tiletune.autotune.values.evidence import Failure, ShapeEvidence, is_fault, is_version_of_0_1, may_be_same
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Environment, Study, Winner
from tiletune.autotune.values.releases import is_release
from tiletune.autotune.values.schema import Schema

MAX_DISTANCE = 3.0
# The built-in kernels' defaults come from a cost model, which beats a winner from further away.
MAX_SHIPPED_DISTANCE = 1.0


@dataclass(frozen=True, slots=True)
class Freshness:
    """What a winner must have been measured under, not to be stale. What is None is not known.

    `triton`, a version or the start of one, is for an asker who knows nothing else of the environment.
    """

    version: Callable[[], str | None]
    environment: Environment | None
    triton: str | None = None

    def has_version(self, study: Study) -> bool:
        return self.version() in (None, study.version)

    def is_stale(self, winner: Winner) -> bool:
        then, now = winner.study.environment, self.environment
        if self.triton is not None:
            if not is_release(then.triton, self.triton):
                return True
        elif now and (then.triton, then.torch, then.driver) != (now.triton, now.torch, now.driver):
            return True
        return not self.has_version(winner.study)

    def rank(self, winner: Winner) -> tuple[Any, ...]:
        """Fresh, then of this version, then the user's own, then new. The uid breaks a tie."""
        current = not self.is_stale(winner), self.has_version(winner.study), not winner.shipped
        return *current, winner.trial.measured_at, winner.trial.uid

    def preferred(self, winners: Iterable[Winner]) -> Winner | None:
        return max(winners, key=self.rank, default=None)


@dataclass(frozen=True, slots=True)
class Finding:
    """The answer, and what a call needs where there is none: this version's record on the shape asked.

    `passes` come fastest first. `unchecked` is a winner of another version that may not be served.
    """

    answer: Answer | None = None
    failures: Sequence[Failure] = ()
    passes: Sequence[Winner] = ()
    unchecked: Winner | None = None

    def failure_of(self, config: Mapping[str, Any]) -> Failure | None:
        return _gravest(f for f in self.failures if may_be_same(config, f.trial.config))

    @property
    def absence(self) -> str | None:
        """Why a shape that has records has no answer."""
        if self.answer:
            return None
        if self.unchecked:
            return (
                f"the winner is of kernel version {self.unchecked.study.version}, and the kernel has "
                "changed: `tiletune validate` checks it and brings it back"
            )
        if failure := _gravest(self.failures):
            outcome = "no winner has been chosen" if self.passes else "nothing passed"
            return f"{outcome} under kernel version {failure.study.version}: {failure}"
        return None


@dataclass(frozen=True, slots=True)
class Matcher:
    """One kernel on one device. `exact_only` leaves out nearest and stale answers."""

    schema: Schema
    now: Freshness
    own: KernelWinners | None
    shipped: Callable[[], KernelWinners | None]
    exact_only: bool = False

    def by_signature(self, signature: str) -> Finding:
        """Shapes may look alike to a call. What it runs must then have passed on each of them."""
        shapes = self.own.signed(signature) if self.own else []
        if not shapes and self.own and (old := self._left_by_0_1(self.own.shapes.values())):
            return Finding(None, old.failures, (), old.unchecked)  # its signatures had no strides to match
        failures = [f for f in self._failures(shapes) if f.workload.call_signature == signature]
        winners, passes = (
            [w for w in found if w.workload.call_signature == signature]
            for found in (_winners(shapes), _passes(shapes))
        )
        passed = {(w.study.version, w.study.shape, w.trial.config) for w in (*winners, *passes)}
        tuned = {(s.version, s.shape) for s in [w.study for w in winners] + [f.study for f in failures]}

        def passed_on_all(winner: Winner) -> bool:
            version, config = winner.study.version, winner.trial.config
            return all((version, shape, config) in passed for of, shape in tuned if of == version)

        sound = (w for w in winners if passed_on_all(w) and self._may_serve(w, w.study.shape, failures, True))
        winner = self.now.preferred(sound)
        answer = self._exact_answer(winner.study.shape, winner) if winner else None
        return self._finding(answer, failures, winners, filter(passed_on_all, passes))

    def by_shape(self, shape: Shape) -> Finding:
        own = self.own.indexed(self.schema) if self.own else None
        same = own.same(shape) if own else ()
        failures = self._failures(same)
        answer = self._exact(shape, same, failures)
        if answer is None or answer.stale:
            shipped = winners.indexed(self.schema) if (winners := self.shipped()) else None
            answer = self._exact(shape, [*same, *shipped.same(shape)], failures) if shipped else answer
            if answer is None and self.schema.nearest and not self.exact_only:
                answer = self._nearest(shape, own, shipped)
        if answer is None and (old := self._left_by_0_1(same)):
            return old
        return self._finding(answer, failures, _winners(same), _passes(same))

    def _left_by_0_1(self, shapes: Collection[ShapeEvidence]) -> Finding | None:
        """Release 0.1.0's faults may be this very code's, so they hold until there are newer records."""
        winners, failures = _winners(shapes), [f for evidence in shapes for f in evidence.failures]
        versions = {each.study.version for each in winners} | {each.study.version for each in failures}
        is_untouched = versions and all(map(is_version_of_0_1, versions))
        if self.schema.nearest or not is_untouched or self.now.version() in (None, *versions):
            return None
        faults = [failure for failure in failures if is_fault(failure.trial)]
        sound = [
            winner
            for winner in winners
            if self.schema.has_in_space(winner.trial.config)
            and not any(may_be_same(winner.trial.config, fault.trial.config) for fault in faults)
        ]
        return Finding(None, faults, sound, next(iter(winners), None))

    def _finding(
        self, answer: Answer | None, failures: list[Failure], winners: list[Winner], passes: Iterable[Winner]
    ) -> Finding:
        # A pass under other software says little where this software has just shown a failure.
        environments = {failure.study.environment for failure in failures}
        fallbacks = [
            each
            for each in passes
            if self.now.has_version(each.study)
            and (each.study.environment in environments or not self.now.is_stale(each))
            and not any(may_be_same(each.trial.config, failure.trial.config) for failure in failures)
        ]
        unchecked = None
        if not (answer or failures or self.schema.nearest):
            unchecked = next((w for w in winners if not self.now.has_version(w.study)), None)
        return Finding(answer, failures, fallbacks, unchecked)

    def _failures(self, shapes: Iterable[ShapeEvidence]) -> list[Failure]:
        return [f for evidence in shapes for f in evidence.failures if self.now.has_version(f.study)]

    def _exact(self, shape: Shape, same: Iterable[ShapeEvidence], failures: list[Failure]) -> Answer | None:
        winner = self.now.preferred(w for w in _winners(same) if self._may_serve(w, shape, failures, True))
        return self._exact_answer(shape, winner) if winner else None

    def _exact_answer(self, shape: Shape, winner: Winner) -> Answer | None:
        stale = self.now.is_stale(winner)
        return None if stale and self.exact_only else Answer(shape, winner, stale=stale)

    def _nearest(self, shape: Shape, own: ShapeIndex | None, shipped: ShapeIndex | None) -> Answer | None:
        failures = self._failures(own.alike(shape)) if own else []
        ours = self._nearest_in(own, shape, failures, MAX_DISTANCE) if own else None
        limit = min(MAX_SHIPPED_DISTANCE, ours.distance) if ours else MAX_SHIPPED_DISTANCE
        theirs = self._nearest_in(shipped, shape, failures, limit) if shipped else None
        if ours and theirs and theirs.distance > ours.distance - 2 * TIE:
            return max(ours, theirs, key=lambda answer: self.now.rank(answer.winner))
        return theirs or ours

    def _nearest_in(
        self, index: ShapeIndex, shape: Shape, failures: list[Failure], limit: float
    ) -> Answer | None:
        region, here = index.roles.locate(shape)
        for ring in index.around(region, here, limit):
            if winner := self.now.preferred(
                w for w in _winners(ring) if self._may_serve(w, shape, failures, False)
            ):
                distance = round(apart(here, index.roles.locate(winner.study.shape)[1]), 9)
                return Answer(shape, winner, "nearest", distance, self.now.is_stale(winner))
        return None

    def _may_serve(self, winner: Winner, shape: Shape, failures: Sequence[Failure], is_exact: bool) -> bool:
        """`failures` are this version's, on the shape asked."""
        config = winner.trial.config
        was_checked = is_exact and self.now.has_version(winner.study)
        if not (was_checked or self._may_lend(config)) or not self._is_legal(config, shape, is_exact):
            return False
        if not was_checked and self.own:
            at_home = self.own.indexed(self.schema).same(winner.study.shape)
            versions = self.now.version(), winner.study.version
            failures = [
                *failures,
                *(f for each in at_home for f in each.failures if f.study.version in versions),
            ]
        # Only where it has passed since is a configuration that failed under other software served.
        has_passed_here = was_checked and not winner.shipped and not self.now.is_stale(winner)
        return not any(
            may_be_same(config, failure.trial.config)
            and not (
                has_passed_here and failure.study.shape == winner.study.shape and _is_before(failure, winner)
            )
            for failure in failures
        )

    def _may_lend(self, config: Config) -> bool:
        """Whether it may run where this version has not checked it."""
        if not self.schema.nearest or not self.schema.has_in_space(config):
            return False
        return not (self.own and self.own.has_gone_wrong(self.now.version() or "", config))

    def _is_legal(self, config: Config, shape: Shape, is_exact: bool) -> bool:
        judge = self.schema.may_allow if is_exact else self.schema.allows
        try:
            return config.keys() <= self.schema.space.keys() and judge(config, shape)
        except KeyError:  # it was tuned without a knob, or a field, that `where` now reads
            return False


def _is_before(failure: Failure, winner: Winner) -> bool:
    return failure.trial.measured_at < winner.trial.measured_at


def _gravest(failures: Iterable[Failure]) -> Failure | None:
    return max(failures, key=lambda failure: is_fault(failure.trial), default=None)


def _winners(shapes: Iterable[ShapeEvidence]) -> list[Winner]:
    return [winner for evidence in shapes for winner in evidence.winners]


def _passes(shapes: Iterable[ShapeEvidence]) -> list[Winner]:
    return [each for evidence in shapes for each in evidence.passes]
