"""Times a suite's expert layers beside whichever of vLLM, triton_kernels and `transformers` are installed.

    tiletune tune --suite layers
    python benchmarks/layers.py [--suite layers] [--only qwen3] [--json]
    TRITON_INTERPRET=1 python benchmarks/layers.py --suite quick        # a rehearsal, with no GPU

The stopwatch is the tuner's: CUDA graph replays on a cold L2, in interleaved rounds, with the sorting
included. A peer runs at the best of a small sweep. Every result is compared with the reference before it is
timed. All kernels are compiled first, on every core.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import re
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from layer_peers import PEERS, Contender
from rich.console import Console
from rich.table import Table

import tiletune
from tiletune.autotune.declare.runtime import INTERPRETING, describe
from tiletune.autotune.measure.arguments import Arguments
from tiletune.autotune.measure.compiling import compile_job, pending_compiles
from tiletune.autotune.measure.timing import Runner, Stopwatch
from tiletune.autotune.suites.read import read_suite
from tiletune.autotune.values.mappings import Shape
from tiletune.kernels.experts.layer import Layer
from tiletune.kernels.experts.tunable import EXPERTS

MAX_ERROR = 0.02  # of a token's norm; a wrong expert among eight is ten times as much
OURS = ("tiletune", "untuned")

Peers = dict[str, Callable[[Layer], Contender]]
Timed = dict[tuple[Any, ...], tuple[float, Runner]]


def make_inputs(shape: Shape, device: torch.device) -> Arguments:
    """The tuner's, but with the usual limit on the gate, which is the only one that vLLM has."""
    made = Arguments.of(EXPERTS.inputs(device, **EXPERTS.arguments(shape)))
    made.kwargs = {name: value for name, value in made.kwargs.items() if name not in ("tf32", "limit")}
    return made


def contenders(shape: Shape, made: Arguments, peers: Peers) -> dict[str, Contender]:
    """A peer that is not installed is dropped from `peers`."""
    layer = made.call(Layer)
    default = EXPERTS.complete({}, shape, describe(layer.x.device))
    found = {
        "tiletune": Contender(lambda: made.call(tiletune.experts)),
        "untuned": Contender(lambda: made.call(tiletune.experts, config=default)),
    }
    for name, peer in list(peers.items()):
        try:
            found[name] = peer(layer)
        except ImportError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
            del peers[name]
    return found


def varied(contender: Contender, chosen: tuple[Any, ...], place: int) -> list[tuple[Any, ...]]:
    return [(*chosen[:place], setting, *chosen[place + 1 :]) for setting in contender.settings[place]]


def calls_to_compile(contender: Contender) -> list[Callable[[], Any]]:
    first = tuple(settings[0] for settings in contender.settings)
    others = [chosen for place in range(len(first)) for chosen in varied(contender, first, place)]
    return [functools.partial(contender.run, *chosen) for chosen in others or [first]]


def compile_or_skip(job: bytes) -> None:
    with contextlib.suppress(Exception):  # the sweep meets the same error, and reports it
        compile_job(job)


def compile_ahead(shapes: Iterable[Shape], device: torch.device, peers: Peers) -> None:
    compile_all(c for shape in shapes for c in contenders(shape, make_inputs(shape, device), peers).values())


def compile_all(found: Iterable[Contender]) -> None:
    jobs: dict[bytes, None] = {}
    for contender in found:
        for call in calls_to_compile(contender):
            jobs |= dict.fromkeys(pending_compiles(call))
    # Forked, the workers have the kernels that triton_kernels has just generated.
    with multiprocessing.get_context("fork").Pool(min(len(os.sched_getaffinity(0)), 32)) as pool:
        pool.map(compile_or_skip, jobs, chunksize=1)


def sweep(
    watch: Stopwatch, name: str, contender: Contender, expected: torch.Tensor, max_error: float = MAX_ERROR
) -> Timed:
    """The settings that give the right result. What is wrong with the others goes to stderr."""
    timed: Timed = {}
    best, norms = tuple(settings[0] for settings in contender.settings), expected.norm(dim=1)
    for place in range(max(len(best), 1)):
        for chosen in varied(contender, best, place) if best else [best]:
            call = functools.partial(contender.run, *chosen)
            try:
                error = ((contender.read(call(), *chosen) - expected).norm(dim=1) / norms).max().item()
                if not error <= max_error:
                    raise ValueError(f"a token is off by {error:.1%}")
            except Exception as failure:
                print(f"{name} at {chosen} is left out: {failure!r:.200}", file=sys.stderr)
                continue
            runner = watch.prepare(call)
            timed[chosen] = watch.screen(runner).latency_us, runner
        best = min(timed, key=lambda chosen: timed[chosen][0], default=best)
    return timed


def fastest(watch: Stopwatch, name: str, contender: Contender, expected: torch.Tensor) -> Runner | None:
    timed = sweep(watch, name, contender, expected)
    return min(timed.values(), key=lambda pair: pair[0])[1] if timed else None


def measure(shape: Shape, device: torch.device, peers: Peers) -> dict[str, float]:
    made = make_inputs(shape, device)
    watch, expected = Stopwatch(device), made.call(EXPERTS.reference).float()
    found = contenders(shape, made, peers)  # which own tensors that the graphs read
    runners = {name: fastest(watch, name, contender, expected) for name, contender in found.items()}
    if not all(runners[name] for name in OURS):
        sys.exit(f"tiletune failed on {shape}")
    timings = watch.race({name: runner for name, runner in runners.items() if runner})
    return {name: timing.latency_us for name, timing in timings.items()}


def show(results: Mapping[str, Mapping[str, float]], title: str) -> None:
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
    shapes = {entry.name: entry.shape(EXPERTS.schema) for entry in entries}
    if not INTERPRETING:
        compile_ahead(shapes.values(), device, peers)
    results = {name: measure(shape, device, peers) for name, shape in shapes.items()}
    if given.json:
        print(json.dumps({"device": describe(device).name, "latency_us": results}))
    else:
        show(results, describe(device).name)


if __name__ == "__main__":
    main()
