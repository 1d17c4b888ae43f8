"""Validation: are the stored winners still right, and still as fast?"""

import dataclasses
import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.progress import Observer, Report, for_each
from tiletune.autotune.sweep.session import ShapeRequest, ShapeSession
from tiletune.autotune.sweep.subjects import LoadKernel, excuse_for, is_set_aside
from tiletune.autotune.sweep.tune import Options, Sweep
from tiletune.autotune.values.errors import InputError, KernelError, StoreError, TiletuneError
from tiletune.autotune.values.evidence import Failure, is_fault
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Status, Study, Trial, Validation, Verdict, Winner
from tiletune.autotune.values.setups import Setup
from tiletune.autotune.values.verdicts import change, tuned_figure, verdict_for
from tiletune.autotune.values.work import InputsKey
from tiletune.autotune.workers.pool import WorkerPool

_SUCCESSORS_TRIED = 12


def validate(
    store: Store,
    pool: WorkerPool,
    winners: Sequence[Winner],
    run: int | None,
    load: LoadKernel,
    *,
    retune: bool = False,
    observer: Observer | None = None,
) -> list[Validation]:
    """Runs each winner again, on fresh inputs, and stores a verdict. `load` finds a kernel by its name."""
    sweep = Sweep(Options(again=True))
    tuned = {(winner.study.kernel, winner.study.version) for winner in winners}

    def judge(winner: Winner, report: Report) -> Validation:
        study, skipped = winner.study, functools.partial(Validation, winner, Verdict.SKIPPED)
        if excuse := excuse_for(winner, pool):
            return skipped(excuse, excused=True)
        kernel = load(study.kernel)
        try:
            request = ShapeRequest(kernel, kernel.schema.parse(study.shape), winner.workload.name)
        except InputError as error:
            # Once today's kernel has been tuned, a shape in other fields is only history.
            is_history = (study.kernel, kernel.version) in tuned
            return skipped(f"the kernel's fields have changed: {error}", file=kernel.file, excused=is_history)
        with ShapeSession.open(store, pool, study.device, request, run) as session:
            validation = _validate(session, winner)
            if is_set_aside(winner, kernel) and validation.verdict is not Verdict.BROKEN:
                validation = _with_default_fault(session, validation)
            if retune and validation.verdict in (Verdict.SLOWER, Verdict.BROKEN):
                store.record_validation(validation, run)  # the search may be cancelled
                validation = _retuned(sweep, session, report, validation)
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

    return for_each(pool, winners, work, observer)


def _with_default_fault(session: ShapeSession, validation: Validation) -> Validation:
    failures, default = session.store.shape_evidence(session.study).failures, session.complete(Config())
    for failure in failures:
        is_default = (failure.study.version, failure.trial.config) == (session.study.version, default)
        if is_default and is_fault(failure.trial):
            detail = f"{validation.detail}; the default, {default}, is {failure.trial.status}"
            return dataclasses.replace(validation, detail=detail, default_fault=failure.trial)
    return validation


def _retuned(sweep: Sweep, session: ShapeSession, report: Report, validation: Validation) -> Validation:
    try:
        best = sweep.tune_shape(session, report).best
    except (InputError, KernelError) as error:  # the verdict stands, though no search can be made
        return dataclasses.replace(validation, detail=f"{validation.detail}; not retuned: {error}")
    return dataclasses.replace(validation, replacement=best.config if best else None)


def _validate(session: ShapeSession, winner: Winner) -> Validation:
    before = tuned_figure(winner, _history(session, winner))
    with session.inputs(2 + secrets.randbits(31)) as inputs_key:

        def check(config: Config) -> Trial:
            return session.check_winner(inputs_key, config, Phase.VALIDATION, winner.trial)

        trial = _run_again(session, inputs_key, winner.trial.config, check, before)
        if not trial.ok:
            return replace_broken(session, inputs_key, winner, trial)
    if session.worker.device.simulated:
        return Validation(winner, Verdict.SAME, "right in the interpreter", session.study, trial)
    ratio = round(change(before, trial), 4)
    detail = f"{trial.latency_us:.4g} µs now, {before.latency_us:.4g} µs when tuned"
    return Validation(winner, verdict_for(ratio), detail, session.study, trial, ratio)


def replace_broken(
    session: ShapeSession, inputs_key: InputsKey, winner: Winner, failure: Trial
) -> Validation:
    """The verdict on a winner that a stored `failure` has withdrawn, with the successor that was found."""
    verdict = session.record_broken(winner, failure)
    try:
        return dataclasses.replace(verdict, replacement=_successor(session, inputs_key, winner, failure))
    except (InputError, KernelError) as error:  # the verdict stands, and must not become a skip
        return dataclasses.replace(verdict, detail=f"{verdict.detail}; no other could be run: {error}")


def _history(session: ShapeSession, winner: Winner) -> list[tuple[Study, Trial]]:
    study = winner.study
    return session.store.history(study.kernel, study.shape, study.device)


def _run_again(
    session: ShapeSession,
    inputs_key: InputsKey,
    stored: Config,
    check: Callable[[Config], Trial],
    before: Trial | None = None,
) -> Trial:
    """Checks, times and stores. A change of speed against `before` must show twice to count."""
    try:
        config = session.complete(stored)
    except InputError as error:
        trial = Trial(stored, Status.UNFIT, Phase.VALIDATION, detail=str(error))
        session.record([trial])
        return trial
    if session.run and (earlier := session.store.checked_before(session.run, session.study, config)):
        return earlier  # the run was killed between this trial and its verdict
    checked = [check(config)]
    default = session.complete(Config()) if checked[0].ok else config
    if default != config and _needs_baseline(session, default):
        checked += session.check(inputs_key, [default], Phase.VALIDATION)
    (trial, *_), race = session.race(inputs_key, checked)
    timed = before and trial.ok and not session.worker.device.simulated
    if timed and before and verdict_for(change(before, trial)) is not Verdict.SAME:
        (second, *_), second_race = session.race(inputs_key, checked)
        if not second.ok or abs(change(before, second) - 1) < abs(change(before, trial) - 1):
            trial, race = second, second_race
    session.record([trial, *filter(is_fault, checked[1:])])
    if trial.ok:
        # A winner that is the default must not seem to gain or lose against an older timing of itself.
        own = {"default": race.configs[default]} if default in race.configs else {}
        session.store.record_baselines(session.study, race.peers | own, session.run)
    return trial


def _needs_baseline(session: ShapeSession, default: Config) -> bool:
    """The first winner under new versions is timed beside the default, unless that is known to fail."""
    study, evidence = session.study, session.store.shape_evidence(session.study)
    fails = any((f.study.version, f.trial.config) == (study.version, default) for f in evidence.failures)
    return not fails and all(winner.study != study for winner in (*evidence.winners, *evidence.withdrawn))


def _successor(session: ShapeSession, inputs_key: InputsKey, broken: Winner, failure: Trial) -> Config | None:
    """The fastest of the other stored configurations that passes a check now."""
    passed = {trial.config: trial for _, trial in _history(session, broken) if trial.ok}
    for config in (broken.trial.config, failure.config):
        passed.pop(config, None)
    ranked = sorted(passed, key=lambda config: passed[config].latency_us or 0.0)
    failures = session.store.shape_evidence(session.study).failures
    failing = {each.trial.config for each in failures if each.study.version == session.study.version}
    untried = [config for config in ranked if config not in failing]
    # What broke the winner often breaks its close rivals too, so the later tries are spread over the rest.
    half = _SUCCESSORS_TRIED // 2
    tries = untried[:half] + untried[half :: max(1, len(untried[half:]) // half)]
    tries += [config for config in ranked if config in failing]

    def check(config: Config) -> Trial:
        return session.check_winner(inputs_key, config, Phase.VALIDATION, broken.trial)

    for config in tries[:_SUCCESSORS_TRIED]:
        if (trial := _run_again(session, inputs_key, config, check)).ok:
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
        "versions_before": Setup.of(study).to_json(),
        "versions_now": Setup.of(validation.study).to_json() if validation.study else None,
    }


def nothing_passed_json(fault: Failure) -> dict[str, Any]:
    """For a shape that has never had a winner, with the keys of a verdict on one."""
    no_winner = Winner(fault.study, fault.trial, fault.workload)
    return validation_json(Validation(no_winner, Verdict.BROKEN, f"nothing passed: {fault}")) | {
        "config": None
    }
