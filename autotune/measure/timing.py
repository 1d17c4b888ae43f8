"""Timing a call: replays of its CUDA graph between events, with L2 evicted before each."""

import contextlib
import statistics
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest import mock

import torch

from tiletune.autotune.values.records import Timer, Timing

K = TypeVar("K", bound=Hashable)
_EVICTION_TIMES_L2 = 4
_HOPELESS = 1.15
_SCREEN_ROUNDS, _SCREEN_US = 2, 1_000
_ROUNDS, _ROUND_US = 12, 600
_MOST_REPLAYS = 5  # in a longer queue, those in the middle read a µs more
# A card that works without a break throttles by 12 to 20%, by an amount that depends on what ran before.
# Resting for a multiple of the time worked keeps its clocks up, and so figures repeat between runs.
_REST = 2.0
# Where a graph and its tensors happen to lie moves a latency by tenths of a µs, which matters below this.
_SHORT_US = 50


@dataclass(frozen=True)
class Runner:
    """A call that is ready to be timed. `reset` runs before each replay, untimed."""

    run: Callable[[], Any]
    reset: Callable[[], None]
    timer: Timer


def summarise(samples_us: list[float], timer: Timer) -> Timing:
    """The mean of the middle half. Replays fall on steps of about 0.2 µs, between which a median jumps."""
    quarter = (len(samples_us) + 1) // 4
    middle = statistics.fmean(sorted(samples_us)[quarter : len(samples_us) - quarter])
    low, _, high = statistics.quantiles(samples_us, method="inclusive") if samples_us[1:] else (middle,) * 3
    return Timing(round(middle, 3), round((high - low) / middle, 4) if middle else 0.0, timer)


class Stopwatch:
    """Times calls on one GPU or, on the CPU, by the wall clock."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        if self._on_gpu:
            size = _EVICTION_TIMES_L2 * torch.cuda.get_device_properties(device).L2_cache_size
            self._evictor = torch.ones(max(size, 1 << 27) // 4, device=device)
            self._stream = torch.cuda.Stream(device)
            self._open_pool()

    def _open_pool(self) -> None:
        """Graphs share one memory pool, which a graph of our own keeps alive."""
        self._pool = torch.cuda.graph_pool_handle()
        self._anchor = self._capture(lambda: self._evictor[:1].clone())

    def prepare(self, call: Callable[[], Any], reset: Callable[[], None] = lambda: None) -> Runner:
        """`call` must have run before, so that it has nothing left to compile."""
        if not self._on_gpu:
            return Runner(call, reset, "clock")
        reset()
        if self._runs_without_host(call):
            try:
                return Runner(self._capture(call).replay, reset, "graph")
            except RuntimeError:
                self._open_pool()  # a capture that succeeds also frees torch's generator from the failed one
        return Runner(call, reset, "events")

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream), warnings.catch_warnings(action="ignore"):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _runs_without_host(self, call: Callable[[], Any]) -> bool:
        """Warms the capture stream up. A failed capture is costly, so a call that waits is found here."""
        with self._on_side_stream(), mock.patch("torch.cuda.synchronize", side_effect=RuntimeError):
            torch.cuda.set_sync_debug_mode("error")
            try:
                call()
            except RuntimeError:
                return False
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return True

    def _capture(self, call: Callable[[], Any]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with self._on_side_stream():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                call()
            finally:
                graph.capture_end()
        return graph

    def sample(self, runner: Runner, count: int) -> list[float]:
        """`count` latencies in µs."""
        if not self._on_gpu:
            return [self._by_clock(runner) for _ in range(count)]
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        self._evictor.sum()  # lets the host run ahead, so that the GPU never waits between two events
        for start, end in pairs:
            runner.reset()
            # Evicting by writing would leave dirty lines, which the timed kernel would have to write back.
            self._evictor.sum()
            start.record()
            runner.run()
            end.record()
        pairs[-1][1].synchronize()
        runner.reset()
        samples = [1e3 * start.elapsed_time(end) for start, end in pairs]
        if (rest_s := _REST * sum(samples) / 1e6) > 5e-4:
            time.sleep(rest_s)
        return samples

    @staticmethod
    def _by_clock(runner: Runner) -> float:
        start = time.perf_counter()
        runner.run()
        elapsed_us = 1e6 * (time.perf_counter() - start)
        runner.reset()
        return elapsed_us

    def screen(self, runner: Runner, best_us: float | None = None) -> Timing:
        """A quick timing, cut short where the call is clearly slower than `best_us`."""
        samples = self.sample(runner, 3 if self._on_gpu else 1)
        if self._on_gpu and (best_us is None or min(samples) < _HOPELESS * best_us):
            count, samples = _replays(min(samples), _SCREEN_US), samples[1:]
            for _ in range(_SCREEN_ROUNDS):
                samples += self.sample(runner, count)
        return summarise(samples, runner.timer)

    def race(
        self, runners: Mapping[K, Runner], elsewhere: Callable[[], Mapping[K, Runner]] = dict
    ) -> dict[K, Timing]:
        """Careful timings, in interleaved rounds, so that drift touches all alike.

        `elsewhere` gives the same calls at other addresses. Short calls move there for each round.
        """
        samples = {key: self.sample(runner, 2 if self._on_gpu else 1) for key, runner in runners.items()}
        if self._on_gpu:
            counts = {key: _replays(min(first), _ROUND_US) for key, first in samples.items()}
            is_short = min(next(iter(samples.values()))) < _SHORT_US  # the first is what the race is about
            # All are made first, so that none takes the addresses that another has left.
            places = [self._warmed(elsewhere()) if is_short else {} for _ in range(_ROUNDS)]
            samples, order = {key: [] for key in runners}, list(runners)
            for moved in places:
                for key in order:
                    samples[key] += self.sample(moved.get(key, runners[key]), counts[key])
                order = order[1:] + order[:1]
        return {key: summarise(samples[key], runner.timer) for key, runner in runners.items()}

    def _warmed(self, runners: Mapping[K, Runner]) -> Mapping[K, Runner]:
        """A graph's first replay also uploads it."""
        for runner in runners.values():
            self.sample(runner, 1)
        return runners


def _replays(latency_us: float, allowed_us: float) -> int:
    return max(1, min(_MOST_REPLAYS, int(allowed_us / max(latency_us, 1.0))))
