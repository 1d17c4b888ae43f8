"""The first launch with a key in this process: the stored winner is recalled, or one is found."""

import contextlib
import math
import threading
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import triton
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from tiletune.autotune.dropin import dispatch, options, reporting
from tiletune.autotune.dropin.best_effort_store import BestEffortStore, log
from tiletune.autotune.dropin.compiling import compile_all
from tiletune.autotune.dropin.crash_journal import CrashJournal
from tiletune.autotune.dropin.in_process_sweep import DeviceFaultError, InProcessSweep
from tiletune.autotune.dropin.invocation import Invocation
from tiletune.autotune.dropin.key_evidence import is_disputed
from tiletune.autotune.dropin.reporting import Heading
from tiletune.autotune.dropin.undoable_launches import IrreversibleWriteError
from tiletune.autotune.values.errors import TiletuneError
from tiletune.autotune.values.mappings import Config, spell
from tiletune.autotune.values.records import Status, Trial

# Raised before anything is launched.
_UNFIT = (OutOfResources, CompilationError, PTXASError)
_one_at_a_time = threading.RLock()


def first_launch(tuner: Any, key: tuple, args: tuple, kwargs: dict[str, Any]) -> Any:
    call = Invocation(tuner, args, kwargs)
    with _one_at_a_time:
        if key in tuner.cache:  # another thread has just tuned it
            return dispatch.launch(tuner, tuner.cache[key], call.positional, args, kwargs)
        try:
            options.warn_of_unknown_keys(tuner)
            with options.default_hooks(tuner):
                return _FirstLaunch(call, key).run()
        finally:
            tuner.nargs = None


class _FirstLaunch:
    def __init__(self, call: Invocation, key: tuple) -> None:
        self.call, self.key = call, key
        self.store = BestEffortStore(call)
        study = self.store.study
        self.subject = " ".join([study.kernel, *(f"{name}={spell(v)}" for name, v in study.shape.items())])
        self.journal = CrashJournal(self.store.journal_prefix())
        self.evidence = self.store.evidence()
        self.suspects = self.journal.take_suspects()
        self.new_trials: dict[Config, Trial] = {}
        self._record(self.evidence.blame(self.suspects))

    def run(self) -> Any:
        call, evidence = self.call, self.evidence
        is_capturing = call.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        can_tune = not is_capturing and not call.kwargs.get("warmup")
        is_retuning = can_tune and len(call.configs) > 1 and reporting.is_on(reporting.RETUNE_VARIABLE)
        configs = list(call.configs) if is_retuning else self._allowed()
        winner = evidence.winner(configs)
        if not can_tune:
            return self._launch_without_tuning(configs, winner, is_capturing)
        if len(call.configs) == 1:
            return self._settle_on(configs[0], zero=options.ZEROES_FOR_A_SOLE_CONFIGURATION)
        if reporting.is_on(reporting.VALIDATE_VARIABLE) and (stored := evidence.closest_winner(configs)):
            return self._validate(stored.config, configs)
        if is_retuning:
            return self._tune(configs)
        if winner and evidence.is_settled(winner, configs):
            self._report_findings(winner)
            # An argument that is not in the key can make the stored winner unfit for this program.
            with contextlib.suppress(*_UNFIT):
                return self._settle_on(winner.config)
        elif winner and not is_disputed(winner):
            return self._tune(configs, winner.config, evidence.untried(configs))
        return self._tune(configs)

    def _allowed(self) -> list[Config]:
        """Only a sure fault stops a program: one that is merely suspected runs if no other can."""
        evidence, configs = self.evidence, self.call.configs
        sound = [config for config in configs if not evidence.fault(config)]
        if not sound:
            reporting.fail_if_strict(findings := self._findings(None))
            advice = "If the cause lay outside the kernel and is mended, run with TILETUNE_RETUNE=1."
            raise TiletuneError("\n".join(["no configuration is left to launch:", *findings, advice]))
        return [config for config in sound if not evidence.objection(config)] or sound

    def _launch_without_tuning(self, configs: list[Config], winner: Trial | None, is_capturing: bool) -> Any:
        """A warm-up may have no real tensors. The choice is not remembered, so a later call still tunes."""
        self._report_findings(winner)
        if not is_capturing:
            compile_all(self.call, [winner.config] if winner else configs, self.journal, self.call.prepare)
        elif not winner and len(self.call.configs) > 1:
            self._warn_untuned("its first launch is being captured in a graph. Launch it once before")
        return self._launch_first_that_fits(configs, winner)

    def _launch_first_that_fits(self, configs: Sequence[Config], winner: Trial | None) -> Any:
        best = winner.config if winner else None
        *others, last = sorted(configs, key=lambda config: (config != best, self.evidence.has_failed(config)))
        for config in others:
            with contextlib.suppress(*_UNFIT):
                return self.call.launch(config)
        return self.call.launch(last)

    def _settle_on(self, config: Config, zero: bool = True) -> Any:
        if zero:
            self.call.zero(config)
        kernel = self.call.launch(config)
        self.call.tuner.cache[self.key] = self.call.configs[config]
        return kernel

    def _tune(
        self, configs: Sequence[Config], incumbent: Config | None = None, added: Sequence[Config] = ()
    ) -> Any:
        start = time.perf_counter()
        suspected = {suspect.config for suspect in self.suspects}
        accused = {config for config in configs if self.evidence.fault(config)}
        try:
            with self.journal.kept():
                trials = InProcessSweep(self.call, self.journal, suspected).run(
                    configs, incumbent, added, accused
                )
        except DeviceFaultError as fault:
            self._record([fault.trial])
            reporting.fail_if_strict(findings := self._findings(None))
            log.warning("tiletune: %s", "\n".join(findings))
            raise fault.__cause__ or fault from None
        except IrreversibleWriteError:
            return self._settle_untuned()
        self._record(trials)
        winner = self.evidence.winner(configs)
        assert winner, "a sweep ends with a finalist, or raises"
        self._report_timings(winner.config, trials, time.perf_counter() - start)
        self._report_findings(winner)
        return self._settle_on(winner.config)

    def _validate(self, stored: Config, configs: Sequence[Config]) -> Any:
        """The program goes on with the new vote's winner, whatever becomes of the stored one."""
        ending = "no vote could be held"
        try:
            return self._tune(configs, stored)
        except Exception as error:
            ending += f": {type(error).__name__}: {error}"
            raise
        finally:
            trial = self.new_trials.get(stored)
            if trial is None or not trial.ok or is_disputed(trial):
                heading = Heading.BROKEN
                reason = ending if trial is None else trial.detail
            elif trial.check == "unchecked":
                heading, reason = Heading.UNCHECKED, trial.detail
            else:
                heading, reason = Heading.HELD, "a majority agrees"
            reporting.tell_command(heading, f"{self.subject}: {stored}: {reason}")

    def _settle_untuned(self) -> Any:
        configs = self._allowed()
        self._report_findings(winner := self.evidence.winner(configs))
        self._warn_untuned("it writes to an address that is in no tensor, so a trial could not be undone")
        self.call.zero(configs[0])
        kernel = self._launch_first_that_fits(configs, winner)
        self.call.tuner.cache[self.key] = self.call.tuner.best_config
        return kernel

    def _warn_untuned(self, reason: str) -> None:
        warnings.warn(f"{self.subject} is neither tuned nor checked: {reason}", RuntimeWarning, stacklevel=1)

    def _record(self, trials: Sequence[Trial]) -> None:
        self.store.record(self.evidence.add_round(trials))
        self.new_trials |= {trial.config: trial for trial in trials}
        for trial in trials:
            if trial.status is Status.TIMEOUT:
                log.warning("tiletune: %s: %s is left out: %s", self.subject, trial.config, trial.detail)

    def _findings(self, winner: Trial | None) -> list[str]:
        """The same whether the vote was held now or is only read."""
        faults = filter(None, map(self.evidence.fault, self.call.configs))
        findings = [f"{self.subject}: {t.config} is on record as {t.status}: {t.detail}" for t in faults]
        if winner and is_disputed(winner):
            findings.append(f"{self.subject}: {winner.detail}, so its winner, {winner.config}, may be wrong")
        return findings

    def _report_findings(self, winner: Trial | None) -> None:
        reporting.warn_or_raise(self._findings(winner))

    def _report_timings(self, winner: Config, trials: Sequence[Trial], seconds: float) -> None:
        """Through the attributes and settings that Triton's own tuner reports by."""
        tuner, theirs = self.call.tuner, self.call.configs
        best = theirs[winner]
        tuner.bench_time = seconds
        tuner.configs_timings = {
            theirs[t.config]: [math.inf if t.latency_us is None else t.latency_us / 1e3] * 3 for t in trials
        }
        if triton.knobs.autotuning.print:
            print(
                f"Triton autotuning for function {tuner.base_fn.__name__},\nwith key as {self.key},\n"
                f"finished after {seconds:.2f}s,\nbest config selected: {best};"
            )
        if listener := getattr(triton.knobs.autotuning, "listener", None):
            *_, jitted = self.call.layers()
            facts = {"configs_timings": tuner.configs_timings, "duration": seconds, "cache_hit": False}
            listener(fn=jitted, key=self.key, best_config=best, **facts)
