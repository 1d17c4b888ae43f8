"""What each knob's values cost, estimated from a sample of shapes. The view `v_knob_effects` has all."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.stats.history import withdrawn
from tiletune.autotune.store.stats.searches import FEWEST_PASSES, BriefTrial, comparable, search_behind
from tiletune.autotune.store.stats.shapes import ShapeRow
from tiletune.autotune.store.stats.summaries import evenly, geometric_mean
from tiletune.autotune.values.mappings import spell

FEWEST_SHAPES = 2
MAX_SHAPES = 50
MAX_TRIALS = 2_000


@dataclass(frozen=True, slots=True)
class ValueEffect:
    """`slowdown` is the best screening with this value over the best with any: a geometric mean of shapes.

    It passed on `shapes` of them, and the fastest trial of `wins` of them has it.
    """

    value: Any
    slowdown: float
    shapes: int
    wins: int


@dataclass(frozen=True, slots=True)
class KnobEffect:
    knob: str
    values: list[ValueEffect]


@dataclass(frozen=True, slots=True)
class KnobEffects:
    """The knob that matters most comes first. Of the `shapes` with a winner, `sampled` searches were read."""

    kernel: str
    device: str
    simulated: bool
    shapes: int
    sampled: int
    knobs: list[KnobEffect]


def value_order(value: Any) -> tuple[float, str]:
    """Numbers by size, then anything else by its text: one knob may mix the two."""
    return value if isinstance(value, int | float) else math.inf, spell(value)


def knob_effects(connection: sa.Connection, shapes: Sequence[ShapeRow]) -> KnobEffects:
    """`shapes` are those of one kernel on one device."""
    tuned = sorted([row for row in shapes if row.config is not None], key=lambda row: row.study_id)
    searches = [
        comparable(search[1], set(withdrawn(connection, row)))
        for row in _sample(connection, shapes[0].kernel, shapes[0].device, tuned)
        if (search := search_behind(connection, row))
    ]
    slowdowns: dict[str, dict[Any, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trials in searches:
        for (knob, value), slowdown in _slowdowns(trials).items():
            slowdowns[knob][value].append(slowdown)
    knobs = [
        KnobEffect(knob, [_effect(value, values[value]) for value in sorted(values, key=value_order)])
        for knob, values in sorted(slowdowns.items())
    ]
    knobs.sort(key=lambda knob: -max(effect.slowdown for effect in knob.values))
    return KnobEffects(
        shapes[0].kernel, shapes[0].device, shapes[0].simulated, len(tuned), len(searches), knobs
    )


def _sample(connection: sa.Connection, kernel: str, device: str, tuned: Sequence[ShapeRow]) -> list[ShapeRow]:
    """Evenly spread over the shapes that may hold a search: about MAX_TRIALS trials in all."""
    query = (
        sa.select(t.shapes.c.key, sa.func.max(t.studies.c.ok))
        .join_from(t.shapes, t.studies)
        .where(*rows.within(kernel, device), t.studies.c.ok >= FEWEST_PASSES)
        .group_by(t.shapes.c.key)
    )
    sizes = dict(connection.execute(query).all())
    spread = evenly([row for row in tuned if row.shape_key in sizes], MAX_SHAPES)
    total = sum(sizes[row.shape_key] for row in spread)
    return evenly(spread, max(FEWEST_SHAPES, len(spread) * MAX_TRIALS // (total or 1)))


def _slowdowns(trials: Sequence[BriefTrial]) -> dict[tuple[str, Any], float]:
    """A search that held a knob at one value says nothing of it."""
    timed = [(us, trial.config) for trial in trials if trial.ok and (us := trial.latency_us)]
    # Slowest first, so that each value is left with its fastest trial.
    timed.sort(key=lambda pair: -pair[0])
    best_us = {setting: us for us, config in timed for setting in config.items()}
    failed = {setting for trial in trials if not trial.ok for setting in trial.config.items()}
    values = Counter(knob for knob, _ in best_us.keys() | failed)
    return {setting: us / timed[-1][0] for setting, us in best_us.items() if values[setting[0]] > 1}


def _effect(value: Any, slowdowns: list[float]) -> ValueEffect:
    return ValueEffect(value, geometric_mean(slowdowns) or 1.0, len(slowdowns), slowdowns.count(1.0))
