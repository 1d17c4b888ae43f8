"""Host time of one eager grouped_gemm call, look-up included, beside torch's grouped_mm. Needs a GPU.

The GPU's share of each call is far shorter than the host's, so the queue never fills.
"""

import statistics
import time
from collections.abc import Callable

import torch

import tiletune

ROUNDS, CALLS = 30, 100


def host_us(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return 1e6 * (time.perf_counter() - start) / CALLS


def main() -> None:
    rows = [167, 183, 177, 153, 139, 204]
    a = torch.randn(sum(rows), 544, device="cuda", dtype=torch.bfloat16)
    b = torch.randn(len(rows), 768, 544, device="cuda", dtype=torch.bfloat16).mT
    offs = torch.tensor(rows, device="cuda").cumsum(0).int()
    calls = {
        "tiletune.grouped_gemm": lambda: tiletune.grouped_gemm(a, b, offs),
        "torch grouped_mm": lambda: torch.nn.functional.grouped_mm(a, b, offs=offs),
    }
    rounds = [{name: host_us(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    print(tiletune.explain(tiletune.grouped_gemm, a, b, offs))
    for name in calls:
        print(f"{name}: {statistics.median(times[name] for times in rounds):.1f} µs")


if __name__ == "__main__":
    main()
