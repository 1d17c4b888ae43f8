"""Tries a call's configurations on the caller's own tensors, and leaves those as they were."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from tiletune.autotune.declare.runtime import INTERPRETING, describe
from tiletune.autotune.dropin.access import Access, compiled_access
from tiletune.autotune.dropin.clock import Clock, stack_given_back
from tiletune.autotune.dropin.compiling import compile_all
from tiletune.autotune.dropin.difference import tolerance
from tiletune.autotune.dropin.invocation import Invocation
from tiletune.autotune.dropin.notes import Notes
from tiletune.autotune.dropin.rehearsal import Irreversible, Rehearsal
from tiletune.autotune.dropin.stand_ins import norm_of_inputs, with_stand_ins
from tiletune.autotune.dropin.voting import Ballot, Judgement, Tally
from tiletune.autotune.values.evidence import finalists
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Status, Timing, Trial

_MAX_DETAIL = 600
# What the order of a float32 sum can move its result by, over the norm of its terms.
_CANCELLATION = 1e-5


class SpoiltDevice(Exception):
    """After an illegal access nothing more runs in this process. The cause is the error that torch raised."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial


class Contest:
    """The `suspected` were compiling when a process died. They compile alone, where they can be blamed."""

    def __init__(self, call: Invocation, notes: Notes, suspected: Collection[Config]) -> None:
        # A fault of earlier work is no configuration's, and another stream's writes must not be undone.
        if call.device.type == "cuda":
            torch.cuda.synchronize(call.device)
        self._call, self._notes, self._suspected = call, notes, suspected
        self._own = Rehearsal(call)
        self._running: list[Config] = []
        self._errors: dict[Config, Exception] = {}
        self._kernels: dict[Config, Any] = {}
        self._accesses: dict[Config, Access | None] = {}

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
                tally = self._decide()
                if added and self._running == [incumbent] and incumbent not in added:
                    return self._unfit()  # a vote of one must not replace the vote that it won
                if rest and not (tally.is_unanimous and incumbent in self._running):
                    self._admit(rest)
                    tally = self._decide()
                judgements = tally.judgements
                wrong = [_trial(config, each) for config, each in judgements.items() if each.wrong]
                self._running = [config for config in self._running if not judgements[config].wrong]
                timed = self._time(judgements, {incumbent, *accused})
            return [*self._unfit(), *wrong, *timed]
        finally:
            self._errors.clear()  # their tracebacks lead back here, and to the caller's tensors

    def _unfit(self) -> list[Trial]:
        return [_failure(config, Status.UNFIT, error) for config, error in self._errors.items()]

    def _admit(self, configs: Sequence[Config]) -> None:
        """Compiles them, and copies what they can write."""
        together = [config for config in configs if config not in self._suspected]
        compile_all(self._call, together, self._notes, self._prepare)
        self._running += configs
        self._each(self._own, self._compile, configs)
        self._own.watch(self._accesses)

    def _prepare(self, config: Config) -> None:
        """A hook's writes are undone too. One that zeroes an output would cover for another that does not."""
        if self._call.configs[config].pre_hook:
            try:
                with self._own.snapshot.watching_torch():
                    self._call.prepare(config)
            finally:
                self._own.snapshot.restore()

    def _compile(self, config: Config) -> None:
        if not INTERPRETING:
            self._prepare(config)
            self._kernels[config] = self._call.compile(config)
        access = compiled_access(self._kernels.get(config))
        self._accesses[config] = access if access and self._call.passes_on(access.names) else None

    def _decide(self) -> Tally:
        """Random data has the last word on dummy data, and on sums that cancel to their rounding errors."""
        tally, own = self._vote(self._own), self._own
        outputs = [argument for argument in own.snapshot.arguments if argument.name in own.written]
        with contextlib.suppress(torch.OutOfMemoryError, Irreversible):
            gap = tally.largest_gap
            if tally.is_blank or (gap and gap <= _CANCELLATION * norm_of_inputs(self._call, outputs)):
                for call in with_stand_ins(self._call, outputs):
                    (other := Rehearsal(call)).watch(self._accesses)
                    if not (second := self._vote(other)).is_blank:
                        return second if tally.is_blank or second.is_unanimous else tally
        return tally

    def _vote(self, rehearsal: Rehearsal) -> Tally:
        ballot = Ballot(tolerance(rehearsal.snapshot.arguments, self._kernels.values()))
        self._each(rehearsal, lambda c: ballot.nominate(c, rehearsal.results(c)), self._running)
        pending = [config for config in self._running if not ballot.has_voted(config)]
        self._each(rehearsal, lambda c: ballot.vote(c, rehearsal.results(c)), pending)
        return ballot.count(self._running)

    def _time(self, judgements: dict[Config, Judgement], seeded: Collection[Config | None]) -> list[Trial]:
        """Those that are `seeded` are finalists however slow they seem."""
        clock = Clock(self._call, self._own.snapshot)
        self._each(self._own, clock.screen, self._running)
        screened = [_trial(config, judgements[config], clock.timings[config]) for config in self._running]
        eligible = [trial for trial in screened if judgements[trial.config].may_win] or screened
        chosen = finalists(eligible, describe(self._call.device))
        chosen += [
            trial.config for trial in eligible if trial.config in seeded and trial.config not in chosen
        ]
        try:
            finals = clock.race(chosen)
        finally:
            self._own.snapshot.restore()
        return screened + [
            _trial(config, judgements[config], finals[config], Phase.FINAL) for config in finals
        ]

    def _each(
        self, rehearsal: Rehearsal, step: Callable[[Config], object], configs: Sequence[Config]
    ) -> None:
        for config in configs:
            with self._notes.about("launch", config):
                self._attempt(rehearsal, step, config)
        self._running = [config for config in self._running if config not in self._errors]
        if not self._running:
            raise next(iter(self._errors.values()))

    def _attempt(self, rehearsal: Rehearsal, step: Callable[[Config], object], config: Config) -> None:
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
                raise SpoiltDevice(_failure(config, Status.CRASHED, error)) from error
            rehearsal.snapshot.restore()


def _failure(config: Config, status: Status, error: Exception) -> Trial:
    """A compiler's message ends with the reason, after the source; CUDA's starts with it."""
    text = str(error).strip()
    reason = text.partition("\n")[0] if status is Status.CRASHED else text[-_MAX_DETAIL:]
    return Trial(config, status, detail=f"{type(error).__name__}: {reason}", check="unchecked")


def _trial(
    config: Config, judgement: Judgement, timing: Timing | None = None, phase: Phase = Phase.SCREEN
) -> Trial:
    status = Status.WRONG if judgement.wrong else Status.OK
    figures = dataclasses.asdict(timing) if timing else {}
    return Trial(
        config,
        status,
        phase,
        error=judgement.error,
        detail=judgement.detail,
        check=judgement.check,
        **figures,
    )
