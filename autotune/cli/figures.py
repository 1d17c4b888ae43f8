"""Figures as the tables show them."""

import statistics
from collections.abc import Iterable, Mapping

from tiletune.autotune.values.records import Timing, Workload

# Above this many FLOP a byte, arithmetic is the rate worth showing.
_ARITHMETIC_BOUND = 100


def micros(latency_us: float | None) -> str | None:
    return None if latency_us is None else f"{latency_us:.{2 if latency_us < 100 else 1}f}"


def rate(workload: Workload, latency_us: float | None) -> str | None:
    if latency_us and workload.flops and workload.flops > _ARITHMETIC_BOUND * (workload.bytes or 0):
        return f"{workload.flops / latency_us / 1e6:.3g} TFLOP/s"
    if latency_us and workload.bytes:
        speed = workload.bytes / latency_us / 1e3
        return f"{speed:.0f} GB/s" if speed >= 10 else f"{speed:.2g} GB/s"
    return None


def gain(other_us: float | None, ours_us: float | None) -> float | None:
    return other_us / ours_us if other_us and ours_us else None


def times(ratio: float | None) -> str | None:
    return None if ratio is None else f"{ratio:.2f}×"


def fastest_peer_us(baselines: Mapping[str, Timing]) -> float | None:
    return min((timing.latency_us for name, timing in baselines.items() if name != "default"), default=None)


def mean_gain(gains: Iterable[float | None], peers: Iterable[str]) -> str:
    """A sentence on the gains over each shape's fastest peer, or nothing where there are not several."""
    known = [value for value in gains if value]
    if len(known) < 2:
        return ""
    mean = statistics.geometric_mean(known)
    against = "the plain reference, where there is no peer" if "reference" in peers else "the peers"
    return f" Against {against}: {times(mean)} as a geometric mean, {times(min(known))} at worst."
