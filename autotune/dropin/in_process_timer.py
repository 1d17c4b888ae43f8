"""Timing inside someone else's program."""

import contextlib
import ctypes
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner

from tiletune.autotune.dropin import options
from tiletune.autotune.dropin.invocation import Invocation
from tiletune.autotune.dropin.saved_tensors import SavedTensors
from tiletune.autotune.measure.timing import Runner, Stopwatch
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Timing

# About 0.2 ms: time for the host to queue a launch, so that the GPU does not wait between the two events.
_HEAD_START_CYCLES = 400_000
_CU_LIMIT_STACK_SIZE = 0


class _EventStopwatch(Stopwatch):
    """Captures no graph: that changes state, such as torch's generator, that the program's threads share."""

    def _open_pool(self) -> None:
        pass


class InProcessTimer:
    """A kernel that has its own `do_bench`, or a subclass's `_bench`, is timed by that."""

    def __init__(self, call: Invocation, saved: SavedTensors) -> None:
        self._call, self._saved = call, saved
        tuner = call.tuner
        is_overridden = getattr(type(tuner), "_bench", None) is not getattr(Autotuner, "_bench", None)
        is_theirs = is_overridden or getattr(tuner, "_do_bench", None) is not None
        self._stopwatch = None if is_theirs else _EventStopwatch(call.device)
        self.timings: dict[Config, Timing] = {}

    def screen(self, config: Config) -> None:
        if self._stopwatch:
            best_us = min((timing.latency_us for timing in self.timings.values()), default=None)
            self.timings[config] = self._stopwatch.screen(self._runner(config), best_us)
        else:
            self.timings[config] = self._their_timing(config)

    def race(self, configs: Sequence[Config]) -> dict[Config, Timing]:
        if self._stopwatch and self._call.device.type == "cuda":
            return self._stopwatch.race({config: self._runner(config) for config in configs})
        return {config: self.timings[config] for config in configs}

    def _runner(self, config: Config) -> Runner:
        call, on_gpu = self._call, self._call.device.type == "cuda"
        # The saved tensors do the work of `restore_value`, and untimed. The author's own hooks may do more.
        has_hooks = options.has_own_hooks(call.tuner)

        def reset() -> None:
            self._saved.undo_known_changes()
            if not has_hooks:
                call.zero(config)
            if on_gpu:
                torch.cuda._sleep(_HEAD_START_CYCLES)

        reset()
        launch = call.launch_as_trial if has_hooks else call.launch
        return Runner(lambda: launch(config), reset, "events" if on_gpu else "clock")

    def _their_timing(self, config: Config) -> Timing:
        call = self._call
        call.tuner.nargs = call.positional
        with options.default_hooks(call.tuner, self._saved.undo_known_changes):
            result: Any = call.tuner._bench(*call.args, config=call.configs[config], **call.kwargs)
        ms = float(result[0] if isinstance(result, Sequence) else result)
        if not math.isfinite(ms):
            raise RuntimeError(f"the kernel's own benchmark gave {ms}")
        return Timing(1e3 * ms, timer="events" if call.device.type == "cuda" else "clock")


@contextlib.contextmanager
def stack_given_back(device: torch.device) -> Iterator[None]:
    """CUDA keeps the largest stack that any launch needed, for every thread: gigabytes, after a bad spill."""
    if device.type != "cuda" or torch.version.hip:
        yield
        return
    cuda, before, after = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(), ctypes.c_size_t()
    cuda.cuCtxGetLimit(ctypes.byref(before), _CU_LIMIT_STACK_SIZE)
    yield
    cuda.cuCtxGetLimit(ctypes.byref(after), _CU_LIMIT_STACK_SIZE)
    if 0 < before.value < after.value:
        cuda.cuCtxSetLimit(_CU_LIMIT_STACK_SIZE, before)
