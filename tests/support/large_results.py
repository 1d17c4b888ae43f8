"""Made-up results of a real one's size and look: a model's expert layers, each with its own routing."""

import math
import random

from support.results import UPGRADED, begin, validate
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Status, Timing, Trial, Workload

GROUPED = builtin_schemas()["grouped_gemm"]
LAYERS = {"gate_up": (768, 4096), "down": (4096, 384), "fused": (768, 2048)}
TOKENS = [2**power for power in range(10)]
UNFIT = "out of resource: shared memory, Required: {}, Hardware limit: 232448. Reducing block sizes may help."
KNOBS = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "block_k": (32, 64, 128, 256),
    "split_k": (1, 2, 3, 4, 6, 8, 12, 16),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5, 6),
    "band": (4, 8, 16),
    "swap": (False, True),
    "tma": (False, True),
}


def _screen(config, scale_us):
    shared = (config["block_m"] + config["block_n"]) * config["block_k"] * config["num_stages"] * 2
    if shared > 232_448:
        return Trial(config, Status.UNFIT, detail=UNFIT.format(shared))
    ideal = {"block_m": 64, "block_n": 128, "block_k": 128, "split_k": 2, "num_stages": 4}
    distance = sum(math.log2(config[knob] / value) ** 2 for knob, value in ideal.items())
    return Trial(config, Status.OK, latency_us=scale_us * (1 + distance / 10), spread=0.01, error=0.002)


def search(store, layer, tokens, routing, size):
    """Gives the study, and its configurations that passed, fastest first."""
    chance, (n, k) = random.Random(f"{layer} {tokens} {routing}"), LAYERS[layer]
    rows = [tokens] * 64 + [0] * 64  # every routing starts alike, and has the same total
    for _ in range(tokens * 8):
        rows[chance.randrange(64, 128)] += 1
    name, m = f"Qwen3-235B-A22B {layer} decode", sum(rows)
    workload = Workload(name, 2.0 * m * n * k, 2.0 * (128 * n * k + m * (n + k)))
    study, scale_us = begin(store, GROUPED, {"ms": rows, "n": n, "k": k}, workload), workload.bytes / 2.5e6
    configs = {Config({knob: chance.choice(KNOBS[knob]) for knob in KNOBS}): None for _ in range(size)}
    trials = [_screen(config, scale_us) for config in configs]
    passed = sorted((trial for trial in trials if trial.ok), key=lambda trial: trial.latency_us)
    finals = [Trial(t.config, Status.OK, Phase.FINAL, t.latency_us * 0.95, 0.004, 0.002) for t in passed[:3]]
    store.record(study, trials + finals)
    peers = {"default": Timing(scale_us * 2.5), "torch._grouped_mm": Timing(scale_us * 1.9)}
    store.record_baselines(study, peers)
    return study, [trial.config for trial in passed]


def model_after_an_upgrade(store):
    """Sixty shapes, the first of 1,000 trials. Of the first four, one broke and one slowed."""
    places = [(layer, tokens, routing) for layer in LAYERS for tokens in TOKENS for routing in (0, 1)]
    searches = [search(store, *place, 1000 if place == places[0] else 20) for place in places]
    for (study, passed), verdict in zip(searches, ("broken", "slower", "same", "same"), strict=False):
        successor = passed[1] if verdict == "broken" else None
        validate(store, study, verdict, environment=UPGRADED, replacement=successor)
    return [study for study, _ in searches]
