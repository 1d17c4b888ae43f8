"""Configurations as rows of small integers, and the ways in which two values of a knob can differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tiletune.autotune.values.mappings import Config

# The tables of gaps grow as the square of this. Past it, values next to each other share a code.
MAX_LEVELS = 128


@dataclass(frozen=True)
class KnobAxis:
    """One knob. `codes` numbers each row's value; each of `gaps` is a squared distance between two codes."""

    codes: np.ndarray
    gaps: tuple[np.ndarray, ...]
    ordered: bool


def axis_of(values: Sequence[Any]) -> KnobAxis:
    """Numbers differ by being unequal, by how far apart they lie, and by whether they are powers of two."""
    levels = list(dict.fromkeys(values))
    ordered = all(isinstance(level, int | float) for level in levels if level is not None)
    if ordered:
        levels.sort(key=lambda level: np.inf if level is None else level)  # None usually means no limit
    share = -(-len(levels) // MAX_LEVELS)
    code = {level: index // share for index, level in enumerate(levels)}
    levels = levels[::share]
    gaps = [1 - np.eye(len(levels))]
    if ordered and len(levels) > 2:
        gaps.append(squared_gaps(np.linspace(0, 2, len(levels))))
        powers = np.array([isinstance(level, int) and level.bit_count() <= 1 for level in levels], float)
        if 1 < powers.sum() < len(levels) - 1:
            gaps.append(squared_gaps(powers))
    return KnobAxis(np.array([code[value] for value in values]), tuple(gaps), ordered)


def squared_gaps(places: np.ndarray) -> np.ndarray:
    return (places[:, None] - places) ** 2


class Grid:
    def __init__(self, configs: Sequence[Config]) -> None:
        self.rows = {config: row for row, config in enumerate(configs)}
        knobs = sorted(set().union(*configs))
        self.axes = [axis_of([config.get(knob) for config in configs]) for knob in knobs]

    def neighbours(self, row: int) -> np.ndarray:
        """A mask of the rows that differ from `row` in one knob at most."""
        return np.sum([axis.codes != axis.codes[row] for axis in self.axes], axis=0) <= 1

    def adjacent(self, row: int) -> np.ndarray:
        """A mask of the neighbours in which that knob has moved by one step at most."""
        steps = [np.abs(axis.codes - axis.codes[row]) for axis in self.axes]
        capped = [s if axis.ordered else np.minimum(s, 1) for s, axis in zip(steps, self.axes, strict=True)]
        return np.sum(capped, axis=0) <= 1
