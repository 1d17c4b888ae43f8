"""Validation: are the stored winners still right, and still as fast?"""

import dataclasses
import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from tiletune.autotune.store.run_winners import checked_before
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.progress import Observer, Report, for_each
from tiletune.autotune.sweep.station import Request, Station
from tiletune.autotune.sweep.subjects import Load
from tiletune.autotune.sweep.tune import Options, Sweep
from tiletune.autotune.sweep.verdicts import change, tuned_figure, verdict_for
from tiletune.autotune.values.errors import InputError, KernelError, StoreError, TiletuneError
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Status, Study, Trial, Validation, Verdict, Winner
from tiletune.autotune.values.work import Problem
from tiletune.autotune.workers.rig import Rig

_SUCCESSORS_TRIED = 12


def validate(
    store: Store,
    rig: Rig,
    winners: Sequence[Winner],
    run: int | None,
    load: Load,
    *,
    retune: bool = False,
    observer: Observer | None = None,
) -> list[Validation]:
    """Runs each winner again, on fresh inputs, and stores a verdict. `load` finds a kernel by its name."""
    sweep = Sweep(Options(again=True))
    tuned = {(winner.study.kernel, winner.study.version) for winner in winners}

    def judge(winner: Winner, report: Report) -> Validation:
        study, skipped = winner.study, functools.partial(Validation, winner, Verdict.SKIPPED)
        if study.device not in rig.devices:
            return skipped(f"this machine has no {study.device.name}", excused=True)
        if winner.trial.check != "reference":
            return skipped("only its own program can run it: use `tiletune run --validate`", excused=True)
        kernel = load(study.kernel)
        try:
            request = Request(kernel, kernel.schema.parse(study.shape), winner.workload.name)
        except InputError as error:
            # Once today's kernel has been tuned, a shape in other fields is only history.
            is_history = (study.kernel, kernel.version) in tuned
            return skipped(f"the kernel's fields have changed: {error}", file=kernel.file, excused=is_history)
        with Station.open(store, rig, study.device, request, run) as station:
            validation = _validate(station, winner)
            if retune and validation.verdict in (Verdict.SLOWER, Verdict.BROKEN):
                validation = _retuned(sweep, station, report, validation)
        return dataclasses.replace(validation, file=kernel.file)

    def work(winner: Winner, report: Report) -> Validation:
        try:
            validation = judge(winner, report)
        except StoreError:
            raise
        except TiletuneError as error:
            validation = Validation(winner, Verdict.SKIPPED, str(error))
        store.record_validation(validation, run)
        return validation

    return for_each(rig, winners, work, observer)


def _retuned(sweep: Sweep, station: Station, report: Report, validation: Validation) -> Validation:
    try:
        best = sweep.tune_shape(station, report).best
    except (InputError, KernelError) as error:  # the verdict stands, though no search can be made
        return dataclasses.replace(validation, detail=f"{validation.detail}; not retuned: {error}")
    return dataclasses.replace(validation, replacement=best.config if best else None)


def _validate(station: Station, winner: Winner) -> Validation:
    before = tuned_figure(winner, _history(station, winner))
    with station.inputs(2 + secrets.randbits(31)) as problem:

        def check(config: Config) -> Trial:
            return station.check_winner(problem, config, Phase.VALIDATION, winner.trial)

        trial = _run_again(station, problem, winner.trial.config, check, before)
        if not trial.ok:
            return replace_broken(station, problem, winner, trial)
    if station.lane.device.simulated:
        return Validation(winner, Verdict.SAME, "right in the interpreter", station.study, trial)
    ratio = round(change(before, trial), 4)
    detail = f"{trial.latency_us:.4g} µs now, {before.latency_us:.4g} µs when tuned"
    return Validation(winner, verdict_for(ratio), detail, station.study, trial, ratio)


def replace_broken(station: Station, problem: Problem, winner: Winner, failure: Trial) -> Validation:
    """The verdict on a winner that a stored `failure` has withdrawn, with the successor that was found."""
    verdict = Validation(
        winner, Verdict.BROKEN, f"{failure.status}: {failure.detail}", station.study, failure
    )
    station.store.record_validation(verdict, station.run)  # the run may be cancelled while it seeks one
    return dataclasses.replace(verdict, replacement=_successor(station, problem, winner, failure))


def _history(station: Station, winner: Winner) -> list[tuple[Study, Trial]]:
    study = winner.study
    return station.store.history(study.kernel, study.shape, study.device)


def _run_again(
    station: Station,
    problem: Problem,
    stored: Config,
    check: Callable[[Config], Trial],
    before: Trial | None = None,
) -> Trial:
    """Checks, times and stores. A change of speed against `before` must show twice to count."""
    try:
        config = station.ask("complete", station.lane.device, stored)
    except InputError as error:
        trial = Trial(stored, Status.UNFIT, Phase.VALIDATION, detail=str(error))
        station.record([trial])
        return trial
    if station.run and (earlier := checked_before(station.store, station.run, station.study, config)):
        return earlier  # the run was killed between this trial and its verdict
    checked = [check(config)]
    (trial,), race = station.race(problem, checked)
    timed = before and trial.ok and not station.lane.device.simulated
    if timed and before and verdict_for(change(before, trial)) is not Verdict.SAME:
        (second,), second_race = station.race(problem, checked)
        if not second.ok or abs(change(before, second) - 1) < abs(change(before, trial) - 1):
            trial, race = second, second_race
    station.record([trial])
    if trial.ok:
        # A winner that is the default must not seem to gain or lose against an older timing of itself.
        is_default = config in race.configs and config == station.ask("complete", station.lane.device, {})
        itself = {"default": race.configs[config]} if is_default else {}
        station.store.record_baselines(station.study, race.peers | itself, station.run)
    return trial


def _successor(station: Station, problem: Problem, broken: Winner, failure: Trial) -> Config | None:
    """The fastest of the other stored configurations that passes a check now."""
    passed = {trial.config: trial for _, trial in _history(station, broken) if trial.ok}
    for config in (broken.trial.config, failure.config):
        passed.pop(config, None)
    ranked = sorted(passed, key=lambda config: passed[config].latency_us or 0.0)
    failures = station.store.shape_evidence(station.study).failures
    failing = {each.trial.config for each in failures if each.study.version == station.study.version}
    untried = [config for config in ranked if config not in failing]
    # What broke the winner often breaks its close rivals too, so the later tries are spread over the rest.
    half = _SUCCESSORS_TRIED // 2
    tries = untried[:half] + untried[half :: max(1, len(untried[half:]) // half)]
    tries += [config for config in ranked if config in failing]

    def check(config: Config) -> Trial:
        return station.check_winner(problem, config, Phase.VALIDATION, broken.trial)

    for config in tries[:_SUCCESSORS_TRIED]:
        if (trial := _run_again(station, problem, config, check)).ok:
            return trial.config
    return None


def validation_json(validation: Validation) -> dict[str, Any]:
    study, trial = validation.winner.study, validation.trial
    return {
        "kernel": study.kernel,
        "name": validation.winner.workload.name,
        "device": study.device.name,
        "shape": study.shape,
        "config": validation.winner.trial.config,
        "verdict": validation.verdict,
        "detail": validation.detail,
        "ratio": validation.ratio,
        "latency_us": trial.latency_us if trial else None,
        "error": trial.error if trial else None,
        "replacement": validation.replacement,
        "file": validation.file,
    }
