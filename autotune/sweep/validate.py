"""Validation: are the stored winners still right, and still as fast?"""

import dataclasses
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from tiletune.autotune.lookup.targets import stored_target
from tiletune.autotune.store.run_winners import checked_before
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.progress import Observer, Report, for_each
from tiletune.autotune.sweep.station import Request, Station
from tiletune.autotune.sweep.tune import Options, Sweep
from tiletune.autotune.sweep.verdicts import change, tuned_figure, verdict_for
from tiletune.autotune.values.catalog import installed_targets
from tiletune.autotune.values.errors import InputError, KernelError, StoreError, TiletuneError
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Status, Trial, Validation, Verdict, Winner
from tiletune.autotune.values.work import Loaded, Problem
from tiletune.autotune.workers.rig import Rig

_SUCCESSORS_TRIED = 12


def validate(
    store: Store,
    rig: Rig,
    winners: Sequence[Winner],
    run: int | None,
    *,
    retune: bool = False,
    observer: Observer | None = None,
    load: Callable[[str], Loaded] | None = None,
) -> list[Validation]:
    """Runs each winner again, on fresh inputs, and stores a verdict. `load` finds a kernel by its name."""
    find = load or (lambda name: load_as_stored(store, rig, name))
    sweep = Sweep(Options(again=True))

    def judge(winner: Winner, report: Report) -> Validation:
        if winner.study.device not in rig.devices:
            raise InputError(f"this machine has no {winner.study.device.name}")
        kernel = find(winner.study.kernel)
        request = Request(kernel, kernel.schema.parse(winner.study.shape), winner.workload.name)
        # A field added with a default carries a winner over once; after that it would displace better ones.
        old = winner.study
        if request.shape != old.shape and store.history(old.kernel, request.shape, old.device):
            raise InputError(f"the kernel's fields have changed, and {request.shape} has records of its own")
        with Station.open(store, rig, winner.study.device, request, run) as station:
            validation = _validate(station, winner)
            if retune and validation.verdict in (Verdict.SLOWER, Verdict.BROKEN):
                return _retuned(sweep, station, report, validation)
            return validation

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


def load_as_stored(store: Store, rig: Rig, name: str) -> Loaded:
    target = name if name in installed_targets() else stored_target(store.kernels()[name].schema)
    kernel = rig.load(target)
    if kernel.schema.name != name:
        raise KernelError(f"{target} is now called {kernel.schema.name}")
    return kernel


def _validate(station: Station, winner: Winner) -> Validation:
    before = tuned_figure(winner, _history(station, winner))
    with station.inputs(2 + secrets.randbits(31)) as problem:
        trial = _run_again(station, problem, winner.trial.config, before)
        if not trial.ok:
            return replace_broken(station, problem, winner, trial)
    if station.lane.device.simulated:
        return Validation(winner, Verdict.SAME, "right in the interpreter", station.study, trial)
    ratio = round(change(before, trial), 4)
    detail = f"{trial.latency_us:.4g} µs now, {before.latency_us:.4g} µs when tuned"
    return Validation(winner, verdict_for(ratio), detail, station.study, trial, ratio)


def replace_broken(station: Station, problem: Problem, winner: Winner, failure: Trial) -> Validation:
    """The verdict on a winner that a stored `failure` has withdrawn, with the successor that was found."""
    successor = _successor(station, problem, _history(station, winner), winner.trial.config)
    detail = f"{failure.status}: {failure.detail}"
    return Validation(winner, Verdict.BROKEN, detail, station.study, failure, replacement=successor)


def _history(station: Station, winner: Winner) -> list[Trial]:
    study = winner.study
    return [trial for _, trial in station.store.history(study.kernel, study.shape, study.device)]


def _run_again(station: Station, problem: Problem, config: Config, before: Trial | None = None) -> Trial:
    """Checks, times and stores. A change of speed against `before` must show twice to count."""
    if station.run and (stored := checked_before(station.store, station.run, station.study, config)):
        return stored  # the run was killed between this trial and its verdict
    try:
        current = station.ask("complete", station.lane.device, config)
    except InputError as error:
        trial = Trial(config, Status.UNFIT, Phase.VALIDATION, detail=str(error))
        station.record([trial])
        return trial
    checked = station.check(problem, [current], Phase.VALIDATION)
    (trial,), race = station.race(problem, checked)
    timed = before and trial.ok and not station.lane.device.simulated
    if timed and before and verdict_for(change(before, trial)) is not Verdict.SAME:
        (second,), second_race = station.race(problem, checked)
        if not second.ok or abs(change(before, second) - 1) < abs(change(before, trial) - 1):
            trial, race = second, second_race
    # A failure is stored under the knobs that were served, so that it withdraws them.
    trial = trial if trial.ok else dataclasses.replace(trial, config=config)
    station.record([trial])
    if trial.ok:
        # A winner that is the default must not seem to gain or lose against an older timing of itself.
        is_default = current in race.configs and current == station.ask("complete", station.lane.device, {})
        itself = {"default": race.configs[current]} if is_default else {}
        station.store.record_baselines(station.study, race.peers | itself, station.run)
    return trial


def _successor(station: Station, problem: Problem, history: Sequence[Trial], broken: Config) -> Config | None:
    """The fastest of the other stored configurations that passes a check now."""
    latest = {trial.config: trial for trial in history if trial.config != broken}
    passed = sorted((t for t in latest.values() if t.ok), key=lambda trial: trial.latency_us or 0.0)
    # What broke the winner often breaks its close rivals too, so the later tries are spread over the rest.
    half = _SUCCESSORS_TRIED // 2
    for old in passed[:half] + passed[half :: max(1, len(passed[half:]) // half)]:
        if (trial := _run_again(station, problem, old.config)).ok:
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
    }
