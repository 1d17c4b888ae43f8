"""Tries a call's configurations on the caller's own tensors, and leaves those as they were."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from tiletune.autotune.declare.runtime import INTERPRETING, describe
from tiletune.autotune.dropin.access import MemoryAccess, compiled_access
from tiletune.autotune.dropin.compiling import compile_all
from tiletune.autotune.dropin.crash_journal import CrashJournal
from tiletune.autotune.dropin.difference import tolerance
from tiletune.autotune.dropin.in_process_timer import InProcessTimer, stack_given_back
from tiletune.autotune.dropin.invocation import Invocation
from tiletune.autotune.dropin.stand_ins import norm_of_inputs, with_stand_ins
from tiletune.autotune.dropin.undoable_launches import IrreversibleWriteError, UndoableLaunches
from tiletune.autotune.dropin.voting import ConfigVerdict, MajorityVote, VoteOutcome
from tiletune.autotune.values.evidence import finalists
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Status, Timing, Trial

_MAX_DETAIL = 600
# What the order of a float32 sum can move its result by, over the norm of its terms.
_CANCELLATION = 1e-5


class DeviceFaultError(Exception):
    """After an illegal access nothing more runs in this process. The cause is the error that torch raised."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial


class InProcessSweep:
    """The `suspected` were compiling when a process died. They compile alone, where they can be blamed."""

    def __init__(self, call: Invocation, journal: CrashJournal, suspected: Collection[Config]) -> None:
        # A fault of earlier work is no configuration's, and another stream's writes must not be undone.
        if call.device.type == "cuda":
            torch.cuda.synchronize(call.device)
        self._call, self._journal, self._suspected = call, journal, suspected
        self._own = UndoableLaunches(call)
        self._running: list[Config] = []
        self._errors: dict[Config, Exception] = {}
        self._kernels: dict[Config, Any] = {}
        self._accesses: dict[Config, MemoryAccess | None] = {}

    def run(
        self,
        configs: Sequence[Config],
        incumbent: Config | None,
        added: Sequence[Config],
        accused: Collection[Config],
    ) -> list[Trial]:
        """Those `added` since the incumbent won meet it alone, and the rest join only if they disagree.

        One of the `accused` that passes is a finalist, as only that clears its record. Where nothing runs,
        the first error is raised.
        """
        first = list(dict.fromkeys([incumbent, *added])) if incumbent and added else configs
        rest = [config for config in configs if config not in first]
        try:
            with stack_given_back(self._call.device):
                self._admit(first)
                outcome = self._decide()
                if added and self._running == [incumbent] and incumbent not in added:
                    return self._unfit()  # a vote of one must not replace the vote that it won
                if rest and not (outcome.is_unanimous and incumbent in self._running):
                    self._admit(rest)
                    outcome = self._decide()
                verdicts = outcome.verdicts
                wrong = [_trial(config, each) for config, each in verdicts.items() if each.wrong]
                self._running = [config for config in self._running if not verdicts[config].wrong]
                timed = self._time(verdicts, {incumbent, *accused})
            return [*self._unfit(), *wrong, *timed]
        finally:
            self._errors.clear()  # their tracebacks lead back here, and to the caller's tensors

    def _unfit(self) -> list[Trial]:
        return [_failure(config, Status.UNFIT, error) for config, error in self._errors.items()]

    def _admit(self, configs: Sequence[Config]) -> None:
        """Compiles them, and copies what they can write."""
        together = [config for config in configs if config not in self._suspected]
        compile_all(self._call, together, self._journal, self._prepare)
        self._running += configs
        self._each(self._own, self._compile, configs)
        self._own.watch(self._accesses)

    def _prepare(self, config: Config) -> None:
        """A hook's writes are undone too. One that zeroes an output would cover for another that does not."""
        if self._call.configs[config].pre_hook:
            try:
                with self._own.saved.watching_torch():
                    self._call.prepare(config)
            finally:
                self._own.saved.restore()

    def _compile(self, config: Config) -> None:
        if not INTERPRETING:
            self._prepare(config)
            self._kernels[config] = self._call.compile(config)
        access = compiled_access(self._kernels.get(config))
        self._accesses[config] = access if access and self._call.passes_on(access.names) else None

    def _decide(self) -> VoteOutcome:
        """Random data has the last word on dummy data, and on sums that cancel to their rounding errors."""
        outcome, own = self._vote(self._own), self._own
        outputs = [argument for argument in own.saved.arguments if argument.name in own.written]
        with contextlib.suppress(torch.OutOfMemoryError, IrreversibleWriteError):
            gap = outcome.largest_gap
            if outcome.is_blank or (gap and gap <= _CANCELLATION * norm_of_inputs(self._call, outputs)):
                for call in with_stand_ins(self._call, outputs):
                    (other := UndoableLaunches(call)).watch(self._accesses)
                    if not (second := self._vote(other)).is_blank:
                        return second if outcome.is_blank or second.is_unanimous else outcome
        return outcome

    def _vote(self, launches: UndoableLaunches) -> VoteOutcome:
        vote = MajorityVote(tolerance(launches.saved.arguments, self._kernels.values()))
        self._each(launches, lambda c: vote.nominate(c, launches.results(c)), self._running)
        pending = [config for config in self._running if not vote.has_voted(config)]
        self._each(launches, lambda c: vote.vote(c, launches.results(c)), pending)
        return vote.count(self._running)

    def _time(self, verdicts: dict[Config, ConfigVerdict], seeded: Collection[Config | None]) -> list[Trial]:
        """Those that are `seeded` are finalists however slow they seem."""
        timer = InProcessTimer(self._call, self._own.saved)
        self._each(self._own, timer.screen, self._running)
        screened = [_trial(config, verdicts[config], timer.timings[config]) for config in self._running]
        eligible = [trial for trial in screened if verdicts[trial.config].may_win] or screened
        chosen = finalists(eligible, describe(self._call.device))
        chosen += [
            trial.config for trial in eligible if trial.config in seeded and trial.config not in chosen
        ]
        try:
            finals = timer.race(chosen)
        finally:
            self._own.saved.restore()
        return screened + [_trial(config, verdicts[config], finals[config], Phase.FINAL) for config in finals]

    def _each(
        self, launches: UndoableLaunches, step: Callable[[Config], object], configs: Sequence[Config]
    ) -> None:
        for config in configs:
            with self._journal.about("launch", config):
                self._attempt(launches, step, config)
        self._running = [config for config in self._running if config not in self._errors]
        if not self._running:
            raise next(iter(self._errors.values()))

    def _attempt(self, launches: UndoableLaunches, step: Callable[[Config], object], config: Config) -> None:
        try:
            step(config)
        except torch.OutOfMemoryError:
            raise  # says nothing of the configuration, and so must not be stored
        except Exception as error:
            self._errors[config] = error
        finally:
            try:
                self._call.wait()
            except RuntimeError as error:
                raise DeviceFaultError(_failure(config, Status.CRASHED, error)) from error
            launches.saved.restore()


def _failure(config: Config, status: Status, error: Exception) -> Trial:
    """A compiler's message ends with the reason, after the source; CUDA's starts with it."""
    text = str(error).strip()
    reason = text.partition("\n")[0] if status is Status.CRASHED else text[-_MAX_DETAIL:]
    return Trial(config, status, detail=f"{type(error).__name__}: {reason}", check="unchecked")


def _trial(
    config: Config, verdict: ConfigVerdict, timing: Timing | None = None, phase: Phase = Phase.SCREEN
) -> Trial:
    status = Status.WRONG if verdict.wrong else Status.OK
    figures = dataclasses.asdict(timing) if timing else {}
    return Trial(
        config,
        status,
        phase,
        error=verdict.error,
        detail=verdict.detail,
        check=verdict.check,
        **figures,
    )
