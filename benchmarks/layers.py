"""Times a suite's expert layers beside whichever of vLLM, triton_kernels and `transformers` are installed.

    tiletune tune --suite layers
    python benchmarks/layers.py [--suite layers] [--only qwen3] [--json]
    TRITON_INTERPRET=1 python benchmarks/layers.py --suite quick        # a rehearsal, with no GPU

The stopwatch is the tuner's: CUDA graph replays on a cold L2, in interleaved rounds, with the sorting
included. A peer runs at the best of a small sweep. Every result is compared with the reference before it is
timed.
"""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Callable

import torch
from layer_peers import PEERS, Calls
from rich.console import Console
from rich.table import Table

import tiletune
from tiletune.autotune.declare.runtime import INTERPRETING, describe
from tiletune.autotune.measure.arguments import Arguments
from tiletune.autotune.measure.timing import Runner, Stopwatch
from tiletune.autotune.suites.read import read_suite
from tiletune.autotune.values.mappings import Shape
from tiletune.kernels.experts.layer import Layer
from tiletune.kernels.experts.tunable import EXPERTS

MAX_ERROR = 0.02  # of a token's norm; a wrong expert among eight is ten times as much
OURS = ("tiletune", "untuned")


def fastest(watch: Stopwatch, name: str, calls: Calls, expected: torch.Tensor) -> Runner | None:
    """Of the calls that give the right result. What is wrong with the others goes to stderr."""
    timed = []
    for configuration, call in calls.items():
        try:
            error = ((call() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
            if not error <= MAX_ERROR:
                raise ValueError(f"a token is off by {error:.1%}")
        except Exception as failure:
            print(f"{name} at {configuration} is left out: {failure!r:.200}", file=sys.stderr)
            continue
        runner = watch.prepare(call)
        timed.append((watch.screen(runner).latency_us, runner))
    return min(timed, key=lambda pair: pair[0])[1] if timed else None


def measure(
    shape: Shape, device: torch.device, peers: dict[str, Callable[[Layer], Calls]]
) -> dict[str, float]:
    made = Arguments.of(EXPERTS.inputs(device, **EXPERTS.arguments(shape)))
    made.kwargs = {name: value for name, value in made.kwargs.items() if name not in ("tf32", "limit")}
    default = EXPERTS.complete({}, shape, describe(device))
    contenders: dict[str, Calls] = {
        "tiletune": {"its winner": lambda: made.call(tiletune.experts)},
        "untuned": {"its default": lambda: made.call(tiletune.experts, config=default)},
    }
    for name, calls_of in list(peers.items()):
        try:
            contenders[name] = calls_of(made.call(Layer))
        except ImportError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
            del peers[name]
    watch, expected = Stopwatch(device), made.call(EXPERTS.reference).float()
    runners = {name: fastest(watch, name, calls, expected) for name, calls in contenders.items()}
    if not all(runners[name] for name in OURS):
        sys.exit(f"tiletune failed on {shape}")
    timings = watch.race({name: runner for name, runner in runners.items() if runner})
    return {name: timing.latency_us for name, timing in timings.items()}


def show(results: dict[str, dict[str, float]], title: str) -> None:
    names = list(dict.fromkeys(name for row in results.values() for name in row))
    table, gains = Table("layer", *(f"{name}, µs" for name in names), "gain", title=title), []
    for layer, row in results.items():
        theirs = [latency for name, latency in row.items() if name not in OURS]
        gains += [min(theirs) / row["tiletune"]] if theirs else []
        times = (f"{row[name]:.1f}" if name in row else "" for name in names)
        table.add_row(layer, *times, f"{gains[-1]:.2f}×" if theirs else "")
    untuned = statistics.geometric_mean(row["untuned"] / row["tiletune"] for row in results.values())
    table.caption = f"untuned takes {untuned:.3f}× as long"
    if gains:
        table.caption += (
            f"; the gain is {statistics.geometric_mean(gains):.3f}×, and {min(gains):.2f}× at worst"
        )
    Console(width=110).print(table)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--suite", default="layers")
    parser.add_argument("--only", default="", help="a pattern for the layers' names")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    if not (INTERPRETING or torch.cuda.is_available()):
        parser.error("this needs a GPU, or else TRITON_INTERPRET=1")
    entries = [e for e in read_suite(given.suite) if e.kernel == "experts" and re.search(given.only, e.name)]
    if not entries:
        parser.error("no expert layer of the suite has such a name")
    device, peers = torch.device("cpu" if INTERPRETING else "cuda:0"), dict(PEERS)
    torch.manual_seed(0)
    results = {entry.name: measure(entry.shape(EXPERTS.schema), device, peers) for entry in entries}
    if given.json:
        print(json.dumps({"device": describe(device).name, "latency_us": results}))
    else:
        show(results, describe(device).name)


if __name__ == "__main__":
    main()
