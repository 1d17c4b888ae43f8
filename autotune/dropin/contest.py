"""Tries a call's configurations on the caller's own tensors, and leaves those as they were."""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from tiletune.autotune.dropin.clock import Clock, stack_given_back
from tiletune.autotune.dropin.invocation import Invocation
from tiletune.autotune.dropin.notes import Notes
from tiletune.autotune.dropin.snapshot import Snapshot
from tiletune.autotune.dropin.stand_ins import with_stand_ins
from tiletune.autotune.dropin.voting import Ballot, Judgement
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Status, Timing, Trial

FINALISTS = 3
_MAX_DETAIL = 600


class SpoiltDevice(Exception):
    """After an illegal access nothing more runs in this process. The cause is the error that torch raised."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial


class Contest:
    def __init__(self, call: Invocation, configs: Sequence[Config], notes: Notes) -> None:
        call.wait()  # a fault of the program's earlier work is no configuration's
        self._call, self._notes = call, notes
        self._running = list(configs)
        self._errors: dict[Config, Exception] = {}
        self._snapshot = Snapshot(call.named)

    def run(self) -> list[Trial]:
        """Where nothing runs, the first error is raised as Triton raised it."""
        with stack_given_back(self._call.device):
            judgements = self._vote()
            if not self._snapshot.outputs and (other := with_stand_ins(self._call)):
                self._call, self._snapshot = other, Snapshot(other.named)
                judgements = self._vote()
            wrong = [_trial(config, judgement) for config, judgement in judgements.items() if judgement.wrong]
            self._running = [config for config in self._running if not judgements[config].wrong]
            timed = self._time(judgements)
        return [
            *(_failure(config, Status.UNFIT, error) for config, error in self._errors.items()),
            *wrong,
            *timed,
        ]

    def _vote(self) -> dict[Config, Judgement]:
        ballot = Ballot(self._snapshot)
        self._each(lambda config: self._call.rehearse(config, ballot.nominate))
        self._each(lambda config: self._call.rehearse(config, lambda _: ballot.vote(config)))
        return ballot.count(self._running)

    def _time(self, judgements: dict[Config, Judgement]) -> list[Trial]:
        clock = Clock(self._call, self._snapshot)
        self._each(clock.screen)
        order = sorted(self._running, key=lambda config: clock.timings[config].latency_us)
        try:
            finals = clock.race([c for c in order if judgements[c].may_win][:FINALISTS] or order[:1])
        finally:
            self._snapshot.restore()
        screened = [_trial(config, judgements[config], clock.timings[config]) for config in self._running]
        return screened + [
            _trial(config, judgements[config], finals[config], Phase.FINAL) for config in finals
        ]

    def _each(self, step: Callable[[Config], object]) -> None:
        for config in self._running:
            with self._notes.about("launch", config):
                self._attempt(step, config)
        self._running = [config for config in self._running if config not in self._errors]
        if not self._running:
            raise next(iter(self._errors.values()))

    def _attempt(self, step: Callable[[Config], object], config: Config) -> None:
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
            self._snapshot.restore()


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
