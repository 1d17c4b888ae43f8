"""The first launch with a key in this process: the stored winner is recalled, or one is found."""

import contextlib
import math
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch
import triton
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from tiletune.autotune.dropin import dispatch
from tiletune.autotune.dropin.compiling import compile_all
from tiletune.autotune.dropin.contest import Contest, SpoiltDevice
from tiletune.autotune.dropin.history import History
from tiletune.autotune.dropin.invocation import Invocation
from tiletune.autotune.dropin.ledger import Ledger, log
from tiletune.autotune.dropin.notes import Notes
from tiletune.autotune.values.errors import TiletuneError
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Status, Trial

# Raised before anything is launched.
_UNFIT = (OutOfResources, CompilationError, PTXASError)
_one_at_a_time = threading.RLock()


def first_launch(tuner: Any, key: tuple, args: tuple, kwargs: dict[str, Any]) -> Any:
    call = Invocation(tuner, args, kwargs)
    with _one_at_a_time:
        if key in tuner.cache:  # another thread has just tuned it
            return dispatch.launch(tuner, tuner.cache[key], call.named, args, kwargs)
        try:
            return _FirstLaunch(call, key).run()
        finally:
            tuner.nargs = None


class _FirstLaunch:
    def __init__(self, call: Invocation, key: tuple) -> None:
        self.call, self.key = call, key
        self.ledger = Ledger(call)
        self.notes = Notes(self.ledger.notes_prefix())
        self.history = History(self.ledger.trials())
        self.suspects = self.notes.take_suspects()
        self._record(self.history.blame(self.suspects))
        self.configs = [config for config in call.configs if not self.history.is_barred(config)]
        if not self.configs:
            name = self.ledger.study.kernel
            raise TiletuneError(f"every configuration of {name} has crashed; see `tiletune trials {name}`")

    def run(self) -> Any:
        call, winner = self.call, self.history.winner(self.configs)
        if call.kwargs.get("warmup"):
            return self._warm_up([winner] if winner else self.configs)
        if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return self._launch_untuned(winner)
        if len(call.configs) == 1:
            return self._settle_on(self.configs[0])
        if winner and (self.history.covers(self.configs) or self.history.came_alone(winner)):
            # An argument that is not in the key can make the stored winner unfit for this program.
            with contextlib.suppress(*_UNFIT):
                return self._settle_on(winner)
        return self._settle_on(self._tune())

    def _warm_up(self, configs: Sequence[Config]) -> Any:
        """There may be no real tensors, so nothing can be tuned."""
        compile_all(self.call, configs, self.notes)
        return self._launch_untuned(configs[0])

    def _launch_untuned(self, winner: Config | None) -> Any:
        """The choice is not remembered, so a later call still tunes."""
        *others, last = sorted(self.configs, key=lambda c: (c != winner, self.history.has_failed(c)))
        for config in others:
            with contextlib.suppress(*_UNFIT):
                return self.call.launch(config)
        return self.call.launch(last)

    def _settle_on(self, config: Config) -> Any:
        self.call.zero(config)
        kernel = self.call.launch(config)
        self.call.tuner.cache[self.key] = self.call.configs[config]
        return kernel

    def _tune(self) -> Config:
        start = time.perf_counter()
        # One that was compiling when a process died compiles alone, at its launch, where it can be blamed.
        alone = {suspect.config for suspect in self.suspects}
        with self.notes.kept():
            compile_all(self.call, [config for config in self.configs if config not in alone], self.notes)
            try:
                trials = Contest(self.call, self.configs, self.notes).run()
            except SpoiltDevice as spoilt:
                self._record([spoilt.trial])
                raise spoilt.__cause__ or spoilt from None
        self._record(trials)
        winner = min((t for t in trials if t.phase is Phase.FINAL), key=lambda t: t.latency_us or 0.0).config
        self._report(winner, trials, time.perf_counter() - start)
        return winner

    def _record(self, trials: Sequence[Trial]) -> None:
        self.ledger.record(trials)
        name = self.ledger.study.kernel
        for trial in trials:
            if trial.status in (Status.WRONG, Status.CRASHED):
                log.warning("tiletune: %s with %s: %s: %s", name, trial.config, trial.status, trial.detail)

    def _report(self, winner: Config, trials: Sequence[Trial], seconds: float) -> None:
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
