"""The work that needs a device: checking and timing."""

import functools
import gc
import os
import time
from collections.abc import Sequence
from typing import Any

import torch

from tiletune.autotune.declare import runtime
from tiletune.autotune.declare.baselines import Prepared
from tiletune.autotune.declare.loading import load
from tiletune.autotune.measure.case import Case, OutOfBoundsError, is_out_of_memory
from tiletune.autotune.measure.compiling import pending_compiles
from tiletune.autotune.measure.expectation import MismatchError
from tiletune.autotune.measure.failures import reason
from tiletune.autotune.measure.probes import Probes
from tiletune.autotune.measure.timing import Runner, Stopwatch
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Device, Environment, Limits, Status, Timing, Trial
from tiletune.autotune.values.work import InputsKey, MeasurerCalls, Race, TrialReply

_KEPT_CASES = 8
_KEPT_SHARE_OF_MEMORY = 0.4
# Checking holds the tensors twice, and the reference's copies, one of them twice as wide.
_COPIES_TO_CHECK = 5


class Measurer(MeasurerCalls):
    """Lives in a worker process, on one GPU or in the interpreter."""

    def __init__(self, index: int) -> None:
        self._on_gpu = not runtime.INTERPRETING
        self._device = torch.device("cuda", index) if self._on_gpu else torch.device("cpu")
        self._cases: dict[InputsKey, Case] = {}
        torch.set_grad_enabled(False)
        if self._on_gpu:
            torch.cuda.set_device(index)
            self._memory_bytes = torch.cuda.get_device_properties(index).total_memory
        else:
            self._memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    @functools.cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self._device)

    @functools.cached_property
    def _probes(self) -> Probes:
        return Probes(self._device, self._stopwatch)

    def identify(self) -> tuple[Device, Environment, str]:
        """The device's model, the environment, and a name for this very card."""
        card = str(torch.cuda.get_device_properties(self._device).uuid) if self._on_gpu else ""
        return runtime.describe(self._device), runtime.environment(), card

    def load(self, target: str) -> None:
        load(target)

    def prepare(self, inputs_key: InputsKey) -> str:
        """Makes the inputs and the reference's results, unless they are at hand. Returns the version."""
        version = load(inputs_key.target).version
        self._keep_case(inputs_key)
        return version

    def _keep_case(self, inputs_key: InputsKey) -> None:
        if inputs_key in self._cases:
            self._cases[inputs_key] = self._cases.pop(inputs_key)
            return
        while self._cases and (len(self._cases) >= _KEPT_CASES or self._is_crowded()):
            del self._cases[next(iter(self._cases))]
        kernel = load(inputs_key.target)
        moved_bytes = kernel.of_shape(kernel.bytes, inputs_key.shape) if kernel.bytes else 0
        for _ in range(2 if _COPIES_TO_CHECK * moved_bytes < self._memory_bytes else 0):
            try:
                self._cases[inputs_key] = Case(kernel, inputs_key.shape, self._device, inputs_key.seed)
                return
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self._cases.clear()
            gc.collect()
        raise InputError(
            f"{kernel.schema.name} {str(inputs_key.shape)[:200]} is too large for the device: "
            f"checking needs about {_COPIES_TO_CHECK} times the tensors' size, "
            f"and it has {self._memory_bytes / 2**30:.0f} GiB of memory"
        )

    def _is_crowded(self) -> bool:
        return self._on_gpu and torch.cuda.memory_allocated() > _KEPT_SHARE_OF_MEMORY * self._memory_bytes

    def release(self, inputs_key: InputsKey) -> None:
        self._cases.pop(inputs_key, None)

    def call_signature(self, inputs_key: InputsKey) -> str | None:
        case = self._cases[inputs_key]
        return (
            None
            if case.kernel.key
            else case.kernel.call_signature(case.arguments.args, case.arguments.kwargs)
        )

    def compile_jobs(self, inputs_key: InputsKey, configs: Sequence[Config]) -> list[list[bytes]]:
        case = self._cases[inputs_key]
        jobs = [pending_compiles(functools.partial(case.launch, config)) for config in configs]
        case.restore()
        self._synchronize()
        return jobs

    def trial(self, inputs_key: InputsKey, config: Config, best_us: float | None) -> TrialReply:
        """Checks a configuration and, if it is right, times it quickly."""
        try:
            error, timing = self._check_and_time(self._cases[inputs_key], config, best_us)
        except MismatchError as mismatch:
            trial = Trial(config, Status.WRONG, error=mismatch.error, detail=str(mismatch))
            return TrialReply(trial, spoiled=isinstance(mismatch, OutOfBoundsError))
        except Exception as failure:
            if is_out_of_memory(failure) and len(self._cases) > 1:
                self._cases = {inputs_key: self._cases[inputs_key]}
                return self.trial(inputs_key, config, best_us)
            try:
                self._synchronize()
            except RuntimeError as fault:
                return TrialReply(
                    Trial(config, Status.CRASHED, detail=str(fault).splitlines()[0]), spoiled=True
                )
            return TrialReply(Trial(config, Status.UNFIT, detail=reason(failure)))
        return TrialReply(
            Trial(
                config,
                Status.OK,
                latency_us=timing.latency_us,
                spread=timing.spread,
                error=error,
                timer=timing.timer,
            )
        )

    def _check_and_time(self, case: Case, config: Config, best_us: float | None) -> tuple[float, Timing]:
        start = time.perf_counter()
        error = case.check(config)
        if not self._on_gpu:  # a second run in the interpreter would double the wait for a meaningless figure
            return error, Timing(round(1e6 * (time.perf_counter() - start), 1), timer="clock")
        return error, self._stopwatch.screen(self._runner(case, config), best_us)

    def _runner(self, case: Case, config: Config) -> Runner:
        return self._stopwatch.prepare(functools.partial(case.launch, config), case.reset)

    def race(self, inputs_key: InputsKey, configs: Sequence[Config], peers: bool, thorough: bool) -> Race:
        """Times checked configurations against each other. `thorough` adds slow baselines, and the probes."""
        case = self._cases[inputs_key]
        peer_calls = self._peers(case, thorough) if peers else {}

        def runners(ours: Case) -> dict[Any, Runner]:
            theirs: dict[Any, Runner] = {
                name: self._stopwatch.prepare(call, case.reset) for name, call in peer_calls.items()
            }
            return {config: self._runner(ours, config) for config in configs} | theirs

        probes = {}
        if self._on_gpu:
            moved_bytes = (
                case.kernel.of_shape(case.kernel.bytes, inputs_key.shape) if case.kernel.bytes else None
            )
            probes = {"yardstick": self._probes.yardstick} | (
                self._probes.of_size(moved_bytes) if thorough else {}
            )
        timings = self._stopwatch.race(
            runners(case) | {(name,): runner for name, runner in probes.items()},
            elsewhere=lambda: runners(case.moved()),
        )
        case.restore()
        probed = {name: timings[name,] for name in probes}
        return Race(
            {config: timings[config] for config in configs},
            {name: timings[name] for name in peer_calls},
            probed,
            probed.pop("yardstick").latency_us if probed else None,
            *(self._probes.clocks() if self._on_gpu else (None, "")),
        )

    def _peers(self, case: Case, slow_too: bool) -> dict[str, Any]:
        """The baselines that work for these arguments; where a kernel has no rival at all, its reference."""
        calls, kernel = {}, case.kernel
        named = kernel.baselines or kernel.rivals
        for name, baseline in (kernel.baselines if named else {"reference": kernel.reference}).items():
            if isinstance(baseline, Prepared) and baseline.slow and not (slow_too and self._on_gpu):
                continue
            try:
                if isinstance(baseline, Prepared):
                    call = case.arguments.call(baseline.prepare)
                else:
                    call = functools.partial(case.arguments.call, baseline)
                if call:
                    call()
                    calls[name] = call
            except Exception:  # a peer may refuse what the kernel takes
                self._synchronize()
            case.reset()
        return calls

    def limits(self) -> Limits | None:
        return self._probes.limits if self._on_gpu else None

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
