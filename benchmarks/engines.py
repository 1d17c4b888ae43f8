"""Tunes an engine's kernel for a model, and times the winners again beside what the user had.

    TRITON_CACHE_DIR=$(mktemp -d) python benchmarks/engines.py DATABASE vllm config.json --tp 8
    python benchmarks/engines.py DATABASE vllm config.json --tp 8 --whole-space 1,128,4096

The first figure is the time from Python's start to the last winner. It is a cold one where the database and
Triton's cache are new. The second timing has fresh inputs, so that no winner gains from having been chosen.
With --whole-space, the winners also meet the fastest of all that the engine's own tuning script tries.
"""

import argparse
import itertools
import math
import statistics
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import psutil

from tiletune.autotune.cli.options import token_counts
from tiletune.autotune.engines.counts import USUAL_COUNTS, shapes_at
from tiletune.autotune.engines.engine import Engine, engine_named
from tiletune.autotune.store.store import Store
from tiletune.autotune.suites.model_config import ModelConfig
from tiletune.autotune.sweep.progress import for_each
from tiletune.autotune.sweep.session import ShapeRequest, ShapeSession
from tiletune.autotune.sweep.tune import Options, tune
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Phase
from tiletune.autotune.values.work import InputsKey
from tiletune.autotune.workers.pool import WorkerPool

SEED = 2
SCRIPT_SPACE = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (64, 128, 256),
    "GROUP_SIZE_M": (16, 1, 32, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
BATCH, FINALISTS = 12, 6


def race(session: ShapeSession, configs: Iterable[Config]) -> dict[Config, float]:
    with session.inputs(SEED) as inputs:
        checked = session.check(inputs, list(dict.fromkeys(configs)), Phase.SCREEN)
        return {t.config: t.latency_us for t in session.race(inputs, checked)[0] if t.latency_us}


def winner_of(session: ShapeSession) -> Config:
    winner = session.store.winner(session.study)
    assert winner, f"nothing passed for {session.study.shape}"
    return winner.trial.config


def against_rivals(engine: Engine, sessions: list[ShapeSession]) -> None:
    def gains(session: ShapeSession, _: object) -> dict[str, float]:
        plan, winner = session.plan({}, may_sample=False), winner_of(session)
        rivals = {"default": plan.default, **plan.rivals}
        timed = race(session, [winner, *rivals.values()])
        found = {name: timed[config] / timed[winner] for name, config in rivals.items() if config in timed}
        cells = "  ".join(f"{gain:.3f}× the {name}" for name, gain in found.items())
        print(
            f"{session.study.shape['tokens']:5} {timed[winner]:8.1f} µs  {cells}  {engine.describe(winner)}"
        )
        return found

    rows = for_each(sessions[0].pool, sessions, gains, None)
    for name in dict.fromkeys(itertools.chain(*rows)):
        column = [row[name] for row in rows if name in row]
        print(
            f"against the {name}: {statistics.geometric_mean(column):.3f}×, and {min(column):.3f}× at worst"
        )


def script_space(engine: Engine, shape: Shape, default: Config) -> list[Config]:
    """The script keeps the tiles that a scale's block divides. vLLM launches a deeper one as the block's."""
    block_n, block_k = shape.get("block", (1, 1))
    configs = (
        dict(zip(SCRIPT_SPACE, values, strict=True)) for values in itertools.product(*SCRIPT_SPACE.values())
    )
    kept = [c for c in configs if c["BLOCK_SIZE_N"] % block_n == 0 and c["BLOCK_SIZE_K"] % block_k == 0]
    deepest = block_k if engine.name == "vllm" and "block" in shape else math.inf
    return [default.replace(config) for config in kept if config["BLOCK_SIZE_K"] <= deepest]


def against_whole_space(engine: Engine, session: ShapeSession, deadline: float) -> None:
    """Each tile at one group size, and then at the others, the fastest tiles first, until the deadline."""
    pool, shape, winner = session.pool, session.study.shape, winner_of(session)
    space = script_space(engine, shape, session.complete(Config()))
    first = {"GROUP_SIZE_M": SCRIPT_SPACE["GROUP_SIZE_M"][0]}
    seen: dict[Config, float] = {}

    def sweep(inputs: InputsKey, configs: list[Config]) -> None:
        for ready in pool.compiled(session.worker, inputs, configs, pool.timeout_s):
            best_us = min(seen.values(), default=math.inf)
            trial = (
                session.worker.trial(inputs, ready, pool.timeout_s, best_us)
                if isinstance(ready, Config)
                else ready
            )
            seen[trial.config] = trial.latency_us or math.inf

    with session.inputs(SEED) as inputs:
        sweep(inputs, [config for config in reversed(space) if config == config.replace(first)])
        rest = sorted((c for c in space if c not in seen), key=lambda config: seen[config.replace(first)])
        while rest and time.monotonic() < deadline:
            sweep(inputs, rest[:BATCH])
            del rest[:BATCH]
    timed = race(session, [winner, *sorted(seen, key=seen.__getitem__)[:FINALISTS]])
    best = min((config for config in timed if config in seen), key=timed.__getitem__)
    left = ""
    if rest:
        ratio = seen[rest[0].replace(first)] / timed[best]
        left = "; the tiles left " + (f"took {ratio:.2f}× as long or more" if ratio < math.inf else "failed")
    print(
        f"{shape['tokens']:5} tokens: {timed[winner]:.1f} µs, {timed[winner] / timed[best]:.3f}× "
        f"the best of {len(seen)} of {len(space)}, {engine.describe(best)}{left}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("database", "engine", "model"):
        parser.add_argument(name)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--tokens", help="in place of the usual 18 counts")
    parser.add_argument("--whole-space", metavar="TOKENS", default="", help="such as 1,128,4096")
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="after which --whole-space starts no more"
    )
    given = parser.parse_args()
    engine = engine_named(given.engine)
    layer, _ = engine.layer(ModelConfig.load(given.model, given.tp), None)
    counts = token_counts(given.tokens) or USUAL_COUNTS
    with WorkerPool() as pool, Store.open(given.database) as store:
        kernel = pool.load_everywhere(engine.schema.target)
        print(f"{pool.devices[0].name}, {pool.environment}, {kernel.version}: {layer}")
        imported_s = time.time() - psutil.Process().create_time()
        requests = [ShapeRequest(kernel, engine.schema.parse(s)) for s in shapes_at(layer, counts)]
        results = tune(store, pool, requests, Options(), None)
        print(
            f"{sum(result.measured for result in results)} trials in "
            f"{time.time() - psutil.Process().create_time():.0f} s, {imported_s:.0f} s of them imports"
        )
        sessions = [ShapeSession(store, pool, pool.workers[0], request, None) for request in requests]
        against_rivals(engine, sessions)
        deadline = time.monotonic() + given.seconds
        chosen = [s for s in sessions if str(s.study.shape["tokens"]) in given.whole_space.split(",")]
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda session: against_whole_space(engine, session, deadline), chosen))


if __name__ == "__main__":
    main()
