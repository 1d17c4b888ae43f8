"""Fills a database with made-up trials, for timing the service. Nothing in it was measured.

    python benchmarks/fill_database.py PATH_OR_URL [--shapes 10000] [--trials 100]

It writes through the store, as a sweep does. A tenth of the shapes also have a winner from an older
environment, a twentieth have only that one and so are stale, and one in a hundred has a winner withdrawn.
Only a few configurations are ever wrong, since such a one is lent to no other shape.
"""

import argparse
import random
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice

from tiletune.autotune.store.store import Store
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import (
    Device,
    Environment,
    Limits,
    Phase,
    Status,
    Study,
    Timing,
    Trial,
    Validation,
    Verdict,
    Winner,
    Workload,
)
from tiletune.autotune.values.schema import Schema

DEVICE = Device("Made-up GPU", "sm_90", 132)
LIMITS = Limits(3e12, 7e14, 4.0)
OLD, NEW = Environment("3.6.0", "2.11.0", "13.0", "580"), Environment("3.8.0", "2.14.0", "13.0", "580")
VERSION = "made-up"
FAULTY = 4
START = datetime(2026, 1, 1, tzinfo=UTC)
FAILURES = {Status.UNFIT: "out of shared memory", Status.WRONG: "row 3 is wrong", Status.TIMEOUT: "no result"}


def shapes() -> Iterator[tuple[Schema, Shape]]:
    """Always the same ones, so a small database holds the first shapes of a large one."""
    rng, seen = random.Random(0), set()
    while True:
        schema = builtin_schemas()["gemm" if rng.random() < 0.75 else "grouped_gemm"]
        fields = {
            "m": round(2 ** rng.uniform(3, 14)),
            "n": 256 * rng.randint(1, 56),
            "k": 256 * rng.randint(1, 56),
        }
        shape = schema.parse(
            fields if schema.name == "gemm" else fields | {"groups": rng.choice((8, 64, 128))}
        )
        if shape not in seen:
            seen.add(shape)
            yield schema, shape


def is_withdrawn(index: int) -> bool:
    return index % 100 == 3


def legal_configs(schema: Schema, shape: Shape, count: int, rng: random.Random) -> list[Config]:
    found: dict[Config, None] = {}
    while len(found) < count:
        config = Config({knob: rng.choice(values) for knob, values in schema.space.items()})
        if schema.allows(config, shape):
            found[config] = None
    return list(found)


def sweep(
    store: Store, study: Study, configs: list[Config], faulty: list[Config], at: datetime, rng: random.Random
) -> Winner:
    """Stores as many trials as there are configurations, the last being the winner's final."""
    m, n, k = (study.shape[name] for name in "mnk")
    flops, moved = 2.0 * m * n * k, 2.0 * (m * k + m * n + study.shape.get("groups", 1) * n * k)
    best_us = (LIMITS.launch_us + 1e6 * max(flops / LIMITS.flops_per_s, moved / LIMITS.bytes_per_s)) * 1.2
    trials = []
    for config in configs[:-1]:
        if trials and (config in faulty or rng.random() < 0.1):
            (status,) = rng.choices(list(FAILURES), (0, 1, 0) if config in faulty else (20, 0, 1))
            trials.append(Trial(config, status, detail=FAILURES[status], measured_at=at))
        else:
            latency_us = best_us * (1 + rng.expovariate(1.0) * bool(trials))
            trials.append(Trial(config, Status.OK, Phase.SCREEN, latency_us, 0.01, 0.002, measured_at=at))
    final = Trial(configs[0], Status.OK, Phase.FINAL, best_us, 0.01, 0.002, measured_at=at)
    store.open_study(study, Workload(flops=flops, bytes=moved))
    store.record(study, [*trials, final])
    gains = {"default": rng.uniform(1.0, 1.8), "torch": rng.uniform(0.9, 1.6)}
    store.record_baselines(study, {name: Timing(best_us * gain) for name, gain in gains.items()})
    return Winner(study, final)


def withdraw(store: Store, winner: Winner, at: datetime) -> None:
    trial = Trial(
        winner.trial.config, Status.WRONG, Phase.VALIDATION, detail="row 3 is wrong", measured_at=at
    )
    store.record(winner.study, [trial])
    store.record_validation(Validation(winner, Verdict.BROKEN, trial.detail, winner.study, trial), None)


def fill(database: str, count: int, trials: int = 100) -> None:
    rng, pools = random.Random(1), {}
    with Store.open(database) as store:
        store.note_device(DEVICE, NEW)
        store.record_limits(DEVICE, LIMITS)
        for index, (schema, shape) in enumerate(islice(shapes(), count)):
            if schema.name not in pools:
                store.save_kernel(schema, VERSION)
                pools[schema.name] = legal_configs(schema, shape, 4 * trials, rng)
            environments = [OLD, NEW] if index % 10 == 1 else [OLD] if index % 20 == 2 else [NEW]
            for environment in environments:
                at = START + timedelta(days=30 * (environment == NEW), minutes=index)
                pool = pools[schema.name]
                faulty = pool[:FAULTY]
                first = rng.choice(faulty if is_withdrawn(index) else pool[FAULTY:])
                others = rng.sample([c for c in pool if c is not first], trials // len(environments) - 1)
                study = Study(schema.name, VERSION, shape, DEVICE, environment)
                winner = sweep(store, study, [first, *others], faulty, at, rng)
            if is_withdrawn(index):
                withdraw(store, winner, at + timedelta(days=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("database")
    parser.add_argument("--shapes", type=int, default=10_000)
    parser.add_argument("--trials", type=int, default=100, help="for each shape")
    arguments = parser.parse_args()
    fill(arguments.database, arguments.shapes, arguments.trials)
