"""The moe suite in f16 and in layout nn, each against bf16 in layout nt.

    python benchmarks/dtypes_and_layouts.py DATABASE

It tunes what the database lacks, and then times a shape's three winners in the same rounds.
"""

import argparse
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tuning import tune

from tiletune.autotune.declare.runtime import INTERPRETING
from tiletune.autotune.measure.case import Case
from tiletune.autotune.measure.timing import Runner, Stopwatch
from tiletune.autotune.suites.read import read_suite
from tiletune.autotune.values.mappings import Config
from tiletune.kernels.gemm.tunable import GROUPED_GEMM

BASE = "bf16 nt"
FORMS = {BASE: {}, "f16": {"dtype": "f16"}, "nn": {"layout": "nn"}}
DEVICE = torch.device("cpu" if INTERPRETING else "cuda")


def race(stopwatch: Stopwatch, tuned: dict[str, dict[str, Any]]) -> dict[str, float]:
    entrants = {
        form: (
            Case(GROUPED_GEMM, GROUPED_GEMM.schema.parse(result["shape"]), DEVICE, seed=2),
            Config(result["best"]["config"]),
        )
        for form, result in tuned.items()
    }
    for case, config in entrants.values():
        case.check(config)

    def runners() -> dict[str, Runner]:
        # A graph does not keep its tensors alive, but the case's `reset` does.
        moved = {form: (case.moved(), config) for form, (case, config) in entrants.items()}
        return {
            form: stopwatch.prepare(partial(c.launch, knobs), c.reset) for form, (c, knobs) in moved.items()
        }

    return {form: timing.latency_us for form, timing in stopwatch.race(runners(), runners).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("database", type=Path)
    parser.add_argument("--suite", default="moe", help="grouped GEMMs in bf16 and layout nt")
    given = parser.parse_args()
    shapes = read_suite(given.suite)
    suite = [
        replace(shape, fields={**shape.fields, **change}) for change in FORMS.values() for shape in shapes
    ]
    results = tune(suite, given.database)["results"]
    stopwatch = Stopwatch(DEVICE)
    ratios: dict[str, dict[str, float]] = {form: {} for form in FORMS if form != BASE}
    for i, shape in enumerate(shapes):
        latencies = race(stopwatch, dict(zip(FORMS, results[i :: len(shapes)], strict=True)))
        print(f"{shape.name}: {', '.join(f'{form} {us:.1f} µs' for form, us in latencies.items())}")
        for form in ratios:
            ratios[form][shape.name] = latencies[form] / latencies[BASE]
    for form, each in ratios.items():
        worst, mean = max(each, key=each.__getitem__), statistics.geometric_mean(each.values())
        print(f"{form} takes {mean:.3f}× as long as {BASE}, and {each[worst]:.3f}× on {worst}")


if __name__ == "__main__":
    main()
