"""What broke, slowed or sped up between two setups, or between two exports. Nothing is run."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any

from tiletune.autotune.store.store import Store
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.evidence import StudyTrials, fold, is_fault, may_be_same
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.records import Device, Study, Trial
from tiletune.autotune.values.setups import Setup, SetupFilter, SetupUse
from tiletune.autotune.values.stored import Snapshot, StudyRecord
from tiletune.autotune.values.verdicts import change, verdict_for

_SETUPS_NAMED = 8
Place = tuple[str, Device, Shape]


class Outcome(StrEnum):
    """Gravest first. `UNCHECKED` has a result on the old side alone, and `NEW` on the new side alone."""

    BROKEN = "broken"
    SLOWER = "slower"
    FASTER = "faster"
    MENDED = "mended"
    SAME = "same"
    UNCHECKED = "unchecked"
    NEW = "new"


@dataclass(frozen=True, slots=True)
class Side:
    """One study, judged by its own trials: a failure under the other setup must not withdraw its winner."""

    study: Study
    name: str | None
    winner: Trial | None
    failures: tuple[Trial, ...]
    measured_at: datetime

    def to_json(self) -> dict[str, Any]:
        return {
            "config": self.winner.config if self.winner else None,
            "latency_us": self.winner.latency_us if self.winner else None,
            "versions": Setup.of(self.study).to_json(),
        }


@dataclass(frozen=True, slots=True)
class ShapeChange:
    """`study` is the newer side's. `ratio` is the new latency over the old, allowing for the yardstick."""

    study: Study
    old: Side | None
    new: Side | None
    outcome: Outcome
    detail: str
    ratio: float | None = None

    @property
    def name(self) -> str | None:
        return next((side.name for side in (self.new, self.old) if side and side.name), None)

    @property
    def setups(self) -> tuple[Setup, Setup] | None:
        return (Setup.of(self.old.study), Setup.of(self.new.study)) if self.old and self.new else None

    def to_json(self) -> dict[str, Any]:
        return {
            "kernel": self.study.kernel,
            "name": self.name,
            "device": self.study.device.name,
            "shape": self.study.shape,
            "verdict": self.outcome,
            "detail": self.detail,
            "ratio": self.ratio,
            "old": self.old.to_json() if self.old else None,
            "new": self.new.to_json() if self.new else None,
            "differs": list(self.setups[0].differences(self.setups[1])) if self.setups else [],
        }


@dataclass(frozen=True)
class Diff:
    """`changes` come gravest first."""

    changes: Sequence[ShapeChange]

    @property
    def counts(self) -> dict[Outcome, int]:
        found = Counter(each.outcome for each in self.changes)
        return {outcome: found[outcome] for outcome in Outcome}

    @property
    def comparisons(self) -> Counter[tuple[str, str, Setup, Setup]]:
        """How many shapes were compared for each kernel, device name, old setup and new setup."""
        return Counter((c.study.kernel, c.study.device.name, *c.setups) for c in self.changes if c.setups)

    def to_json(self) -> dict[str, Any]:
        comparisons = [
            {
                "kernel": kernel,
                "device": device,
                "old": old.to_json(),
                "new": new.to_json(),
                "differs": list(old.differences(new)),
                "shapes": shapes,
            }
            for (kernel, device, old, new), shapes in self.comparisons.items()
        ]
        results = [each.to_json() for each in self.changes]
        return {"counts": self.counts, "comparisons": comparisons, "results": results}


def diff_setups(
    store: Store,
    old: str | None = None,
    new: str | None = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Diff:
    """`old` and `new` are as `SetupFilter.parse` takes them; with neither, each kernel's last two setups."""
    if (old is None) != (new is None):
        raise InputError("name both the old versions and the new, or neither for the last two")
    uses = store.setups(kernel, device)
    named = (_named(old, uses), _named(new, uses)) if old is not None and new is not None else None
    if named and named[0] == named[1]:
        raise InputError(f"{old} and {new} name the same versions, so there is nothing to compare")
    groups: dict[tuple[str, str], list[Setup]] = defaultdict(list)
    for use in uses:
        groups[use.kernel, use.device].append(use.setup)
    changes = list[ShapeChange]()
    for place, setups in groups.items():
        olds, news = named or (set(setups[1:2]), {setups[0]})
        if len(setups) > 1 and not olds.isdisjoint(setups):
            for sides in _sides(store.snapshot(*place)).values():
                changes += _between(sides, olds, news)
    return _diff(changes)


def diff_snapshots(old: Snapshot, new: Snapshot) -> Diff:
    """Each shape as it was last measured in the one and in the other."""
    before, after = _sides(old, new), _sides(new)
    places = before | after
    return _diff(_judge(_latest(before.get(place, ())), _latest(after.get(place, ()))) for place in places)


def _named(text: str, uses: Sequence[SetupUse]) -> set[Setup]:
    wanted = SetupFilter.parse(text)
    if found := {use.setup for use in uses if wanted.admits(use.setup)}:
        return found
    latest = list(dict.fromkeys(str(use.setup) for use in uses))[:_SETUPS_NAMED]
    raise InputError(f"nothing was measured under {text[:200]!r} (the latest: {'; '.join(latest) or 'none'})")


def _sides(snapshot: Snapshot, newer: Snapshot | None = None) -> dict[Place, list[Side]]:
    """A shape that was stored before a field was added goes with the one that has the field's default."""
    kernels = snapshot.kernels | (newer.kernels if newer else {})
    schemas = {name: kernel.schema for name, kernel in kernels.items()} | builtin_schemas()
    places = defaultdict(list)
    for record in snapshot.studies:
        study, shape = record.study, record.study.shape
        if schema := schemas.get(study.kernel):
            with suppress(InputError):
                shape = schema.parse(shape)
        if side := _side(record):
            places[study.kernel, study.device, shape].append(side)
    return places


def _side(record: StudyRecord) -> Side | None:
    """None for a search that has neither a winner nor a failure yet."""
    evidence = fold([StudyTrials(record.study, record.trials)])
    if not (evidence.winners or evidence.failures):
        return None
    winner = evidence.winners[0].trial if evidence.winners else None
    failures = tuple(failure.trial for failure in evidence.failures)
    at = max(trial.measured_at for trial in record.trials)
    return Side(record.study, record.workload.name, winner, failures, at)


def _latest(sides: Iterable[Side]) -> Side | None:
    return max(sides, key=lambda side: side.measured_at, default=None)


def _between(sides: Sequence[Side], olds: set[Setup], news: set[Setup]) -> Iterator[ShapeChange]:
    """Of several old studies, the one most like the new is taken, so that little else has changed."""
    new = _latest(side for side in sides if Setup.of(side.study) in news)

    def likeness(side: Side) -> tuple[int, datetime]:
        return -len(Setup.of(side.study).differences(Setup.of((new or side).study))), side.measured_at

    old = max((s for s in sides if s is not new and Setup.of(s.study) in olds), key=likeness, default=None)
    if old or new:
        yield _judge(old, new)


def _judge(old: Side | None, new: Side | None) -> ShapeChange:
    if old and new:
        return ShapeChange(new.study, old, new, *_compare(old, new))
    if old:
        return ShapeChange(old.study, old, None, Outcome.UNCHECKED, "no result on the new side")
    assert new
    return ShapeChange(new.study, None, new, Outcome.NEW, "no result on the old side")


def _compare(old: Side, new: Side) -> tuple[Outcome, str, float | None]:
    before, after = old.winner, new.winner
    if before is None:
        if after is None:
            return Outcome.SAME, "no winner on either side", None
        return Outcome.MENDED, f"it had no winner, and now has {after.config}", None
    failures = [
        trial
        for trial in new.failures
        if may_be_same(before.config, trial.config) and not (after and after.config == trial.config)
    ]
    if after is None and not failures and not any(map(is_fault, new.failures)):
        return Outcome.UNCHECKED, "the new search has chosen no winner", None
    if failures or after is None:
        failure = max(failures or new.failures, key=is_fault)
        successor = f"the winner is now {after.config}" if after else "there is no winner now"
        reason = failure.detail.partition("\n")[0]
        return Outcome.BROKEN, f"{failure.config} is {failure.status}: {reason}; {successor}", None
    moved = "" if may_be_same(before.config, after.config) else f"; the winner is now {after.config}"
    if new.study.device.simulated:
        return Outcome.SAME, f"right in the interpreter{moved}", None
    if not (before.latency_us and after.latency_us):
        return Outcome.SAME, f"not timed on both sides{moved}", None
    ratio = round(change(before, after), 4)
    return Outcome(verdict_for(ratio)), f"{before.latency_us:.4g} → {after.latency_us:.4g} µs{moved}", ratio


def _diff(changes: Iterable[ShapeChange]) -> Diff:
    gravity = {outcome: rank for rank, outcome in enumerate(Outcome)}

    def order(each: ShapeChange) -> tuple[int, float]:
        ratio = each.ratio or 1.0
        return gravity[each.outcome], min(ratio, 1 / ratio)

    return Diff(sorted(changes, key=order))
