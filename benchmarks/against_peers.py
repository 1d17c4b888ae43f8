"""Times grouped GEMMs and quantised layers beside DeepGEMM, vLLM, triton_kernels and Marlin, if installed.

    tiletune tune --suite quantised
    python benchmarks/against_peers.py [--suite moe] [--only fp8_qwen3] [--remember peers.json] [--json]

The method is that of layers.py. The peer of an FP8 layer is our own layer on the same weights in bf16.
`--remember` keeps each peer's best settings in a file, and sweeps only those where it has a case already.
Use one file for each model of GPU.
"""

import argparse
import concurrent.futures
import functools
import json
import multiprocessing
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import layers
import torch
from gemm_peers import PEERS, Product, deepgemm, marlin
from layer_peers import Contender

import tiletune
from tiletune.autotune.declare.runtime import INTERPRETING, describe
from tiletune.autotune.declare.tunable import Tunable
from tiletune.autotune.measure.arguments import Arguments
from tiletune.autotune.measure.timing import Stopwatch
from tiletune.autotune.suites.read import read_suite
from tiletune.autotune.values.mappings import Shape
from tiletune.kernels.experts.layer import Layer
from tiletune.kernels.experts.tunable import EXPERTS
from tiletune.kernels.formats.fields import parse_format
from tiletune.kernels.gemm.tunable import GROUPED_GEMM

BF16 = "ours in bf16"
_KERNELS = {"grouped_gemm": GROUPED_GEMM, "experts": EXPERTS}
_LEAST_FP8_TOKENS = 32  # below which a layer's time is mostly that of its launches
_MOST_KEPT, _KEPT_WITHIN = 2, 1.05
_GPU_WORKERS = 8
# A sum's last bits may round the gate's result to another FP8 value. Two such roundings, of 2.7% each, differ
# by 3.8% if they are wholly independent.
_MAX_ERROR_OF_FP8_ROWS = 0.038

# For each case and peer: of each list of its settings, those that are worth trying, as text.
Remembered = dict[str, dict[str, list[list[str]]]]


class Case(NamedTuple):
    name: str
    kernel: str
    shape: Shape

    @property
    def tunable(self) -> Tunable:
        return _KERNELS[self.kernel]

    @property
    def kind(self) -> str:
        return parse_format(self.shape.get("format")).kind

    @property
    def table(self) -> str:
        if self.kernel != "experts":
            return f"{self.kind.upper()} GEMMs"
        is_apart = self.kind == "fp8" and self.shape["tokens"] < _LEAST_FP8_TOKENS
        return f"{self.kind.upper()} layers" + f" below {_LEAST_FP8_TOKENS} tokens" * is_apart

    def inputs(self, device: torch.device) -> Arguments:
        if self.kernel == "experts":
            return layers.make_inputs(self.shape, device)
        made = Arguments.of(GROUPED_GEMM.inputs(device, **GROUPED_GEMM.arguments(self.shape)))
        del made.kwargs["tf32"]  # which is no argument of the public call
        return made


def read_cases(suite: str, pattern: str) -> list[Case]:
    entries = (e for e in read_suite(suite) if e.kernel in _KERNELS and re.search(pattern, e.name))
    cases = (Case(e.name, e.kernel, e.shape(_KERNELS[e.kernel].schema)) for e in entries)
    return [
        case for case in cases if "ms" in case.shape or (case.kernel == "experts" and case.kind != "plain")
    ]


def dequantised(made: Arguments) -> Arguments:
    x, gate_up, down, *routing = made.args
    return Arguments((x, gate_up.dequantize(x.dtype), down.dequantize(x.dtype), *routing), made.kwargs)


class Bench:
    def __init__(self, device: torch.device, remembered: Remembered) -> None:
        self.device, self.remembered, self.absent = device, remembered, set[str]()

    def contenders(self, case: Case, made: Arguments) -> dict[str, Contender]:
        call = functools.partial(made.call, getattr(tiletune, case.kernel))
        default = case.tunable.complete({}, case.shape, describe(self.device))
        found = {"tiletune": Contender(call), "untuned": Contender(functools.partial(call, config=default))}
        if (case.kernel, case.kind) == ("experts", "fp8"):
            return found | {BF16: Contender(functools.partial(dequantised(made).call, tiletune.experts))}
        given = (
            made.call(Layer)
            if case.kernel == "experts"
            else Product(made.args[0], made.args[1].mT, case.shape["ms"])
        )
        for name, peer in PEERS[case.kernel, case.kind].items():
            try:
                if name not in self.absent:
                    found[name] = self._narrowed(peer(given), case, name)
            except ImportError as error:
                print(f"{name} is left out: {error}", file=sys.stderr)
                self.absent.add(name)
        return found

    def _narrowed(self, contender: Contender, case: Case, name: str) -> Contender:
        if not (kept := self.remembered.get(case.name, {}).get(name)):
            return contender
        lists = zip(contender.settings, kept, strict=True)
        return contender._replace(
            settings=[
                [one for one in settings if repr(one) in texts] or settings for settings, texts in lists
            ]
        )

    def compile_ahead(self, cases: list[Case]) -> None:
        """DeepGEMM and Marlin are compiled only as they launch, so they need processes that have the GPU."""
        with concurrent.futures.ProcessPoolExecutor(
            _GPU_WORKERS, multiprocessing.get_context("spawn")
        ) as pool:
            if any("Marlin" in PEERS.get((case.kernel, case.kind), ()) for case in cases):
                pool.submit(compile_marlin)

            def with_triton_kernels() -> Iterator[Contender]:
                for case in cases:
                    found = self.contenders(case, case.inputs(self.device))
                    for setting in found.pop("DeepGEMM").settings[0] if "DeepGEMM" in found else ():
                        pool.submit(compile_deepgemm, case, setting)
                    yield from (contender for name, contender in found.items() if name != "Marlin")

            layers.compile_all(with_triton_kernels())

    def measure(self, case: Case, watch: Stopwatch) -> dict[str, float]:
        made = case.inputs(self.device)
        exact, runners = made.call(case.tunable.reference).float(), {}
        found = self.contenders(case, made)  # which own tensors that the graphs read
        for name, contender in found.items():
            expected = dequantised(made).call(EXPERTS.reference).float() if name == BF16 else exact
            rounds_rows = case.shape.get("quantize_rows") and name in layers.OURS
            max_error = _MAX_ERROR_OF_FP8_ROWS if rounds_rows else layers.MAX_ERROR
            timed = layers.sweep(watch, f"{case.name}: {name}", contender, expected, max_error)
            if ranked := sorted(timed, key=lambda chosen: timed[chosen][0]):
                least_us, runners[name] = timed[ranked[0]]
                near = [chosen for chosen in ranked if timed[chosen][0] <= _KEPT_WITHIN * least_us]
                if contender.settings:
                    kept = [
                        list(dict.fromkeys(map(repr, place)))[:_MOST_KEPT]
                        for place in zip(*near, strict=True)
                    ]
                    self.remembered.setdefault(case.name, {}).setdefault(name, kept)
        timings = watch.race(runners) if runners else {}
        return {name: timing.latency_us for name, timing in timings.items()}


def compile_deepgemm(case: Case, setting: Any) -> None:
    """The call is captured and never replayed. If it fails, the sweep says why."""

    shape = case.shape

    def hollow(block: tuple[int, int], *sizes: int) -> Any:
        if case.kind == "plain":
            return torch.empty(sizes, dtype=torch.bfloat16, device="cuda")
        counts = (-(-size // side) for size, side in zip(sizes[-2:], block, strict=True))
        values = torch.empty(sizes, dtype=torch.float8_e4m3fn, device="cuda")
        return tiletune.FP8(values, torch.empty(*sizes[:-2], *counts, device="cuda"), block)

    a, weights = (
        hollow((1, 128), shape["m"], shape["k"]),
        hollow((128, 128), shape["groups"], shape["n"], shape["k"]),
    )
    contender = deepgemm(Product(a, weights, shape["ms"]))
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        contender.run(setting)


def compile_marlin() -> None:
    """For Hopper it comes as PTX, which takes the driver 20 s. The driver keeps the result on disk."""
    ones = torch.ones(1, 256, 128, dtype=torch.bfloat16, device="cuda")
    contender = marlin(Product(ones[0, :1], tiletune.MXFP4.quantize(ones), [1]))
    contender.run(contender.settings[0][0])


def show(cases: list[Case], results: Mapping[str, Mapping[str, float]], device_name: str) -> None:
    tables = defaultdict(dict)
    for case in cases:
        tables[case.table][case.name] = results[case.name]
    for title, rows in tables.items():
        layers.show(rows, f"{title}, {device_name}")
    ratios = [row["untuned"] / row["tiletune"] for row in results.values()]
    mean = statistics.geometric_mean(ratios)
    print(f"Over all, untuned takes {mean:.3f}× as long, and {max(ratios):.2f}× at worst.")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--suite", default="quantised")
    parser.add_argument("--only", default="", help="a pattern for the cases' names")
    parser.add_argument("--remember", type=Path, metavar="FILE", help="the peers' best settings")
    parser.add_argument("--json", action="store_true", help="a line for each case, as it is timed")
    given = parser.parse_args()
    if not (INTERPRETING or torch.cuda.is_available()):
        parser.error("this needs a GPU, or else TRITON_INTERPRET=1")
    if not (cases := read_cases(given.suite, given.only)):
        parser.error("no quantised layer of the suite, and no grouped GEMM with ms, has such a name")
    file, device = given.remember, torch.device("cpu" if INTERPRETING else "cuda:0")
    bench = Bench(device, json.loads(file.read_text()) if file and file.exists() else {})
    torch.manual_seed(0)
    if not INTERPRETING:
        bench.compile_ahead(cases)
    watch, device_name, results = Stopwatch(device), describe(device).name, {}
    for case in cases:
        results[case.name] = row = bench.measure(case, watch)
        line = json.dumps({"case": case.name, "device": device_name, "latency_us": row})
        print(line, file=sys.stdout if given.json else sys.stderr, flush=True)
        if file:
            file.write_text(json.dumps(bench.remembered, indent=1) + "\n")
    right = {name: row for name, row in results.items() if row.keys() >= set(layers.OURS)}
    if right and not given.json:
        show([case for case in cases if case.name in right], right, device_name)
    if failed := [name for name in results if name not in right]:
        sys.exit(f"tiletune failed on {', '.join(failed)}")


if __name__ == "__main__":
    main()
