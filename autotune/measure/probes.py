"""Fixed work that shows what state a GPU is in, and what it can do at best."""

import functools
from collections.abc import Callable
from typing import Any

import pynvml
import torch

from tiletune.autotune.measure.timing import Runner, Stopwatch
from tiletune.autotune.values.records import Limits

_GIB = 1 << 30
_THROTTLES = {0x4: "power cap", 0x8: "slowdown", 0x20: "thermal", 0x40: "thermal", 0x80: "power brake"}


class Probes:
    def __init__(self, device: torch.device, stopwatch: Stopwatch) -> None:
        self._device, self._stopwatch = device, stopwatch

    def _ready(self, call: Callable[[], Any]) -> Runner:
        call()
        runner = self._stopwatch.prepare(call)
        # A graph does not keep its tensors alive; `call` does.
        return Runner(runner.run, functools.partial(lambda kept: None, call), runner.timer)

    def _matmul(self, side: int) -> Callable[[], Any]:
        a, b = torch.randn(2, side, side, device=self._device, dtype=torch.float16)
        return functools.partial(torch.mm, a, b.T)

    def _copy(self, moved_bytes: float) -> Callable[[], Any]:
        source = torch.rand(max(int(moved_bytes) // 8, 1), device=self._device)
        return functools.partial(torch.empty_like(source).copy_, source)

    @functools.cached_property
    def yardstick(self) -> Runner:
        """Part arithmetic and part memory traffic, and no Triton: an upgrade of that cannot move it."""
        matmul, copy = self._matmul(2048), self._copy(64 << 20)
        return self._ready(lambda: (matmul(), copy()))

    def of_size(self, moved_bytes: float | None) -> dict[str, Runner]:
        """An empty kernel, and a copy and a fill that move as many bytes as a kernel must."""
        runners = {"empty": self._ready(lambda: torch.cuda._sleep(0))}
        if moved_bytes:
            filled = torch.empty(max(int(moved_bytes) // 4, 1), device=self._device)
            runners["copy"] = self._ready(self._copy(moved_bytes))
            runners["fill"] = self._ready(functools.partial(filled.fill_, 1.5))
        return runners

    @functools.cached_property
    def limits(self) -> Limits:
        side = 8192
        timings = self._stopwatch.race({**self.of_size(_GIB), "matmul": self._ready(self._matmul(side))})
        launch_us = timings["empty"].latency_us
        seconds = {name: (timing.latency_us - launch_us) / 1e6 for name, timing in timings.items()}
        return Limits(
            _GIB / min(seconds["copy"], seconds["fill"]), 2 * side**3 / seconds["matmul"], launch_us
        )

    def clocks(self) -> tuple[int | None, str]:
        """The multiprocessors' clock in MHz and the reasons it is held down, where NVML tells."""
        try:
            pynvml.nvmlInit()
            card = pynvml.nvmlDeviceGetHandleByUUID(
                f"GPU-{torch.cuda.get_device_properties(self._device).uuid}"
            )
            reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(card)
            clock_mhz = pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM)
        except pynvml.NVMLError:
            return None, ""
        return clock_mhz, ", ".join(sorted({name for bit, name in _THROTTLES.items() if reasons & bit}))
