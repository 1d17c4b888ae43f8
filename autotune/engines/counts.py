"""An engine's file has an entry for some token counts, and any other count gets the nearest."""

import itertools
from collections.abc import Iterable, Mapping
from typing import TypeVar

from tiletune.autotune.values.mappings import Shape

T = TypeVar("T")
USUAL_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)


def served_ranges(counts: Iterable[int]) -> dict[int, tuple[int, int]]:
    """The fewest and the most tokens that get each entry. For the last, just over twice its count."""
    ordered = sorted(set(counts))
    ends = [(count + following) // 2 for count, following in itertools.pairwise(ordered)]
    starts = [1, *(end + 1 for end in ends)]
    return dict(zip(ordered, zip(starts, [*ends, 2 * ordered[-1] + 1], strict=True), strict=True))


def nearest(table: Mapping[int, T], tokens: int) -> T:
    """Of two that are equally near, the first in the file."""
    return table[min(table, key=lambda count: abs(count - tokens))]


def shapes_at(layer: Shape, counts: Iterable[int]) -> list[Shape]:
    """An engine's kernel has the fields `tokens` and `serves`. The others describe the layer."""
    return [layer.replace({"tokens": count, "serves": ends}) for count, ends in served_ranges(counts).items()]


def layer_of(shape: Shape) -> Shape:
    return Shape(item for item in shape.items() if item[0] not in ("tokens", "serves"))
