"""Made-up search spaces that behave like a GEMM's: smooth in the large, with cliffs, failures and quirks."""

import itertools
import math
import random

from tiletune.autotune.values.mappings import Config

KNOBS = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (32, 64, 128, 256),
    "block_k": (32, 64, 128, 256),
    "split_k": (1, 2, 4, 8),
    "num_stages": (2, 3, 4),
    "loads": ("pointers", "tma"),
    "persistent": (False, True),
}
CONFIGS = [Config(zip(KNOBS, values, strict=True)) for values in itertools.product(*KNOBS.values())]
_QUIRKS = [random.Random(index).lognormvariate(0, 0.02) for index in range(len(CONFIGS))]


def gemm_space(m, n, k, cores=132):
    return {c: _latency(c, m, n, k, cores, quirk) for c, quirk in zip(CONFIGS, _QUIRKS, strict=True)}


def _latency(config, m, n, k, cores, quirk):
    bm, bn, bk, split, stages, loads, persistent = config.values()
    if (bm + bn) * bk * stages > 116_000:
        return None
    waves = math.ceil(math.ceil(m / bm) * math.ceil(n / bn) * split / cores)
    step = max(bm * bn * bk / 3e6, (bm + bn) * bk / (4e4 if loads == "tma" else 3e4)) + 0.12 / stages**2
    tile = (math.ceil(k / split / bk) + stages / 2) * step + (0.2 if persistent else 0.6)
    spills = 3 if bm * bn > 128 * 256 else 1
    return 4 + 0.5 * persistent + waves * tile * spills * quirk + (split > 1) * (2 + m * n * split / 4e5)


def search(strategy, space, batch=8, noise=None):
    """Runs a strategy to its end, and returns what it tried, in order."""
    tried = []
    while configs := strategy.propose(batch):
        for config in configs:
            strategy.observe(config, space[config] and space[config] * (noise() if noise else 1))
        tried += configs
    return tried


def score(space, tried):
    return min(filter(None, space.values())) / min(filter(None, map(space.get, tried)))
