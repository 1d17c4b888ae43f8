"""A look-up in memory at 1,000 and 10,000 shapes, beside a scan of every shape, in interleaved rounds.

    python benchmarks/lookup_index.py

The winners are made up, and all lie where one nearest match could reach them, which is the worst case.
Times are CPU time, and include reading the fields. No answer is remembered from one look-up to the next.
"""

import random
import statistics
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable, Sequence

from tiletune.autotune.lookup.index import EvidenceIndex, distance
from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.evidence import ShapeEvidence
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device, Environment, Phase, Status, Study, Trial, Winner

SCHEMA = builtin_schemas()["gemm"]
DEVICE, ENVIRONMENT = Device("Made-up GPU", "sm_90", 132), Environment("3.6.0", "2.11.0")
CONFIG = Config({knob: values[0] for knob, values in SCHEMA.space.items()})
SIZES, ROUNDS, QUERIES = (1_000, 10_000), 15, 200


def draw(count: int, rng: random.Random) -> list[Shape]:
    return [SCHEMA.parse({side: round(2 ** rng.uniform(6, 14)) for side in "mnk"}) for _ in range(count)]


def library_of(shapes: Sequence[Shape]) -> WinnerLookup:
    def evidence(shape: Shape) -> ShapeEvidence:
        study = Study(SCHEMA.name, "made-up", shape, DEVICE, ENVIRONMENT)
        return ShapeEvidence(
            SCHEMA.name, DEVICE, shape, (Winner(study, Trial(CONFIG, Status.OK, Phase.FINAL, 1)),)
        )

    index = EvidenceIndex()
    index.update({}, [], map(evidence, shapes))
    lookup = WinnerLookup(index=index)
    lookup.find(SCHEMA.name, shapes[0])  # arranges the index
    return lookup


def each_us(ask: Callable[[Shape], object], shapes: Sequence[Shape]) -> float:
    start = time.thread_time()
    for shape in shapes:
        ask(shape)
    return (time.thread_time() - start) / len(shapes) * 1e6


def one_round(lookup: WinnerLookup, tuned: Sequence[Shape], rng: random.Random) -> dict[str, float]:
    def ask(shape: Shape) -> object:
        return lookup.find(SCHEMA.name, shape)

    return {
        "exact": each_us(ask, rng.sample(tuned, QUERIES)),
        "nearest": each_us(ask, draw(QUERIES, rng)),
        "scan": each_us(lambda shape: [distance(SCHEMA, shape, other) for other in tuned], draw(1, rng)),
    }


def main() -> None:
    rng, built, seen = random.Random(0), {}, defaultdict(list)
    for size in SIZES:
        tracemalloc.start()
        tuned = draw(size, rng)
        built[size] = library_of(tuned), tuned, tracemalloc.get_traced_memory()[0] / 1e6
        tracemalloc.stop()
    for _ in range(ROUNDS):
        for size, (lookup, tuned, _) in built.items():
            seen[size].append(one_round(lookup, tuned, rng))
    for size, rounds in seen.items():
        times = (f"{name} {statistics.median(r[name] for r in rounds):,.0f} µs" for name in rounds[0])
        print(f"{size:>6,} shapes: {', '.join(times)}, {built[size][2]:.0f} MB")


if __name__ == "__main__":
    main()
