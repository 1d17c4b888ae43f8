"""What a shape's trials amount to. The store, an export's reader and the drop-in all ask `fold`.

A configuration fails under one kernel version, in every environment but one where it has passed since.
A study's winner is the fastest of its latest round, unless that has failed since.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device, Phase, Status, Study, Trial, Winner, Workload

USUAL_TIMEOUT_S = 60.0
VERSION_DIGITS = 16
_MOST_FINALISTS = 8
_FINALIST_WITHIN = 1.06


@dataclass(frozen=True, slots=True)
class StudyTrials:
    study: Study
    trials: Sequence[Trial]
    workload: Workload = field(default_factory=Workload)


@dataclass(frozen=True, slots=True)
class Failure:
    """A failed trial that no later check in its study has answered."""

    study: Study
    trial: Trial
    workload: Workload = field(default_factory=Workload)

    def __str__(self) -> str:
        return f"{self.trial.config} is on record as {self.trial.status}: {self.trial.detail}"


@dataclass(frozen=True, slots=True)
class ShapeEvidence:
    """One shape on one device, over all versions and environments. Winners and failures are newest first.

    `withdrawn` would be winners but for a failure. `passes`, fastest first, are what else a call may fall
    back on. They are kept only where a failure has left a study with no winner, or the kernel has no `key`.
    """

    kernel: str
    device: Device
    shape: Shape
    winners: tuple[Winner, ...] = ()
    failures: tuple[Failure, ...] = ()
    withdrawn: tuple[Winner, ...] = ()
    passes: tuple[Winner, ...] = ()


def fold(studies: Sequence[StudyTrials]) -> ShapeEvidence:
    """The studies are one shape's. The order of studies and of trials does not matter."""
    failing = [each for each in studies if not all(trial.ok for trial in each.trials)]
    limits = _longest_limits(studies) if failing else {}
    failures = [failure for each in failing for failure in _failures(each, limits)]
    failures.sort(key=lambda failure: _order(failure.trial))
    failed_at = {(f.study.version, f.trial.config): f.trial.measured_at for f in failures}
    winners: list[Winner] = []
    withdrawn: list[Winner] = []
    passes: list[Winner] = []
    for each in studies:
        leader = max(filter(qualifies, each.trials), key=_order, default=None)
        failed = failed_at.get((each.study.version, leader.config)) if leader else None
        stands = leader is not None and (failed is None or failed < leader.measured_at)
        if leader:
            (winners if stands else withdrawn).append(Winner(each.study, leader, each.workload))
        if (failures and not stands) or each.workload.call_signature is not None:
            latest = {trial.config: trial for trial in trusted(each.trials) if trial.ok}
            sound = (
                trial for trial in latest.values() if (each.study.version, trial.config) not in failed_at
            )
            passes += [Winner(each.study, trial, each.workload) for trial in sound]
    passes.sort(key=lambda each: (each.trial.latency_us or math.inf, each.trial.uid))
    study = studies[0].study
    return ShapeEvidence(
        study.kernel,
        study.device,
        study.shape,
        _newest_first(winners),
        tuple(reversed(failures)),
        _newest_first(withdrawn),
        tuple(passes),
    )


def finalists(passed: Iterable[Trial], device: Device) -> list[Config]:
    """Those so near the fastest that only a careful timing can part them, fastest first.

    The interpreter's timings are not worth refining.
    """
    ranked = sorted(passed, key=lambda trial: trial.latency_us or 0.0)
    limit_us = _FINALIST_WITHIN * (ranked[0].latency_us or 0.0)
    leaders = ranked[: 1 if device.simulated else _MOST_FINALISTS]
    return [trial.config for trial in leaders if (trial.latency_us or 0.0) <= limit_us]


def qualifies(trial: Trial) -> bool:
    """Whether it passed the checks that a winner must."""
    return trial.ok and trial.phase is not Phase.SCREEN


def is_fault(trial: Trial) -> bool:
    """Whether the kernel is surely to blame. `unfit` and `timeout` can be the tuning machine's doing."""
    return trial.status in (Status.WRONG, Status.CRASHED)


def is_cut_short(trial: Trial, needed_s: float = 0.0) -> bool:
    """Whether it ran out of a limit too short to tell a hang from a slow start."""
    limit_s = trial.timeout_s or math.inf
    return trial.status is Status.TIMEOUT and limit_s < max(needed_s, USUAL_TIMEOUT_S)


def is_version_of_0_1(version: str) -> bool:
    """Release 0.1.0 hashed a kernel in another way, to more digits, so the same code had another version."""
    return re.fullmatch("[0-9a-f]{20}", version) is not None


def may_be_same(config: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether filling in missing knobs could make one launch of the two."""
    return all(other.get(knob, value) == value for knob, value in config.items())


def as_round(trials: Sequence[Trial], at: datetime) -> list[Trial]:
    """Finalists that were timed against each other share one time, which is how a round is known."""
    return [replace(trial, measured_at=at) if qualifies(trial) else trial for trial in trials]


def trusted(trials: Iterable[Trial]) -> list[Trial]:
    """A study's trials, oldest first, since its winner last failed or came back.

    The version was the same throughout, so something that it cannot see has changed.
    """
    ordered = sorted(trials, key=_order)
    start, leader, is_withdrawn = 0, None, False
    for index, trial in enumerate(ordered):
        fails = not trial.ok and not is_cut_short(trial)
        if trial.config == leader and (fails or (is_withdrawn and qualifies(trial))):
            start, is_withdrawn = index, fails
        elif qualifies(trial):
            leader, is_withdrawn = trial.config, False
    return ordered[start:]


def _order(trial: Trial) -> tuple[datetime, bool, float, str]:
    """By time. The fastest of a round comes last in it, and a failure after a pass of the same moment."""
    return trial.measured_at, not trial.ok, -(trial.latency_us or math.inf), trial.uid


def _newest_first(winners: list[Winner]) -> tuple[Winner, ...]:
    if len(winners) > 1:
        winners.sort(key=lambda winner: _order(winner.trial), reverse=True)
    return tuple(winners)


def _longest_limits(studies: Sequence[StudyTrials]) -> dict[tuple[str, Config], float]:
    passed = [
        (trial.timeout_s, each.study.version, trial.config)
        for each in studies
        for trial in each.trials
        if trial.timeout_s and qualifies(trial)
    ]
    return {(version, config): limit_s for limit_s, version, config in sorted(passed, key=lambda p: p[0])}


def _failures(each: StudyTrials, limits: Mapping[tuple[str, Config], float]) -> list[Failure]:
    # A later `unfit` must not hide that the configuration was `wrong`.
    latest: dict[tuple[Config, bool], Trial] = {}
    for trial in sorted(each.trials, key=_order):
        if qualifies(trial):
            latest.pop((trial.config, False), None)
            latest.pop((trial.config, True), None)
        elif not trial.ok and not is_cut_short(trial, limits.get((each.study.version, trial.config), 0.0)):
            latest[trial.config, is_fault(trial)] = trial
    return [Failure(each.study, trial, each.workload) for trial in latest.values()]
