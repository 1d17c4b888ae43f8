"""The rows of each group, where a shape gives only their sum."""

import functools
import itertools
import math
import random
import statistics
from collections.abc import Sequence

# The spread of the logarithm of an expert's load, as a top-k router gives it.
_SKEW = 0.9


@functools.lru_cache(maxsize=64)
def _running_shares(groups: int) -> list[float]:
    normal, draw = statistics.NormalDist(0, _SKEW), random.Random(0)
    loads = [math.exp(normal.inv_cdf((rank + 0.5) / groups)) for rank in range(groups)]
    running = list(itertools.accumulate(sorted(loads, key=lambda _: draw.random())))
    return [0.0, *(load / running[-1] for load in running)]


def deal_rows(groups: int, m: int) -> Sequence[int]:
    """Uneven, and the same every time."""
    return [round(m * end) - round(m * start) for start, end in itertools.pairwise(_running_shares(groups))]
