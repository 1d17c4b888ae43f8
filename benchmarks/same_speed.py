"""Times the grouped GEMM of several checkouts in one process, in turn and on the same tensors. Needs a GPU.

    git worktree add /tmp/before main
    python benchmarks/same_speed.py /tmp/before .

The cases are the shipped winners, and then some with split-K, which few winners use. Each has the device's
time, as the tuner takes it, and the host's time for an eager call. Ratios are to the first checkout.
"""

import argparse
import functools
import itertools
import statistics
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from checkouts import Case, import_from, shipped_cases

_FEW_ROWS = {"block_m": 16, "block_n": 64, "block_k": 128, "num_stages": 5, "swap": True, "schedule": "tiled"}
_MORE_ROWS = _FEW_ROWS | {"block_m": 64, "block_n": 128, "num_stages": 4, "swap": False}
_GLUON = _MORE_ROWS | {"block_m": 128, "block_k": 64, "num_stages": 6}
SPLIT_CASES = [
    Case("split 2", [16], 4096, 14336, _FEW_ROWS | {"split_k": 2}),
    Case("split 8", [9, 7], 512, 8192, _FEW_ROWS | {"split_k": 8}),
    Case("split 32", [16], 256, 16384, _FEW_ROWS | {"split_k": 32}),
    Case("split 3 of largek", [188, 210], 768, 4096, _MORE_ROWS | {"split_k": 3}),
    Case("split dealt", [1100, 1200], 1024, 4096, _GLUON | {"schedule": "dealt", "split_k": 4}),
]
_MOST_MOVED_BYTES = 32 << 20
_HOST_ROUNDS, _HOST_CALLS = 9, 20


def host_us(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    return 1e6 * timeit.timeit(call, number=_HOST_CALLS) / _HOST_CALLS


def operands(case: Case) -> tuple[torch.Tensor, ...]:
    a = torch.randn(sum(case.ms), case.k, device="cuda", dtype=torch.bfloat16)
    b = a.new_empty(len(case.ms), case.n, case.k).normal_(std=case.k**-0.5)
    return a, b.mT, torch.tensor(list(itertools.accumulate(case.ms)), device="cuda", dtype=torch.int32)


def measure(case: Case, checkouts: list[Path], stopwatch: Any) -> tuple[list[float], list[float]]:
    """Each checkout's µs on the device, and on the host."""
    tensors, functions = operands(case), [import_from(checkout).grouped_gemm for checkout in checkouts]

    def calls(on: tuple[torch.Tensor, ...]) -> list[Callable[[], Any]]:
        return [functools.partial(function, *on, config=case.config) for function in functions]

    def runners(moved: bool = True) -> dict[int, Any]:
        kept.append(operands(case) if moved and tensors[1].nbytes < _MOST_MOVED_BYTES else tensors)
        return dict(enumerate(map(stopwatch.prepare, calls(kept[-1]))))

    kept: list[tuple[torch.Tensor, ...]] = []
    # A first call may import its kernel.
    first, *others = (import_from(one).grouped_gemm(*tensors, config=case.config) for one in checkouts)
    if not all(torch.equal(first, other) for other in others):
        print(f"{case.name}: the results differ")
    device_us = [timing.latency_us for timing in stopwatch.race(runners(False), runners).values()]
    rounds = [[host_us(call) for call in calls(tensors)] for _ in range(_HOST_ROUNDS)]
    return device_us, [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkouts", type=Path, nargs="+")
    checkouts = parser.parse_args().checkouts
    import_from(checkouts[-1])
    from tiletune.autotune.measure.timing import Stopwatch

    stopwatch = Stopwatch(torch.device("cuda", 0))
    print(torch.cuda.get_device_name())
    for cases in (shipped_cases(), SPLIT_CASES):
        rows = [measure(case, checkouts, stopwatch) for case in cases]
        means = [
            list(map(statistics.geometric_mean, zip(*side, strict=True))) for side in zip(*rows, strict=True)
        ]
        for name, row in zip([*(case.name for case in cases), "geometric mean"], [*rows, means], strict=True):
            device, host = (" ".join(f"{us:8.2f} ({us / side[0]:.3f})" for us in side) for side in row)
            print(f"{name:20} device µs {device}   host µs {host}", flush=True)


if __name__ == "__main__":
    main()
