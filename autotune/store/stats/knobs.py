"""What each knob's values cost, estimated from a sample of shapes. The view `v_knob_effects` has all."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.stats.history import last_search
from tiletune.autotune.store.stats.shapes import ShapeRow
from tiletune.autotune.store.stats.summaries import evenly, geometric_mean
from tiletune.autotune.values.mappings import spell

MAX_SHAPES = 50
MAX_TRIALS = 2_000


@dataclass(frozen=True, slots=True)
class ValueEffect:
    """`slowdown` is the best latency with this value over the best with any: a geometric mean of shapes.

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
    """The knob that matters most comes first. `sampled` of the `shapes` that have a winner were read."""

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
    tuned = sorted([row.study_id for row in shapes if row.config is not None])
    slowdowns: dict[str, dict[Any, list[float]]] = defaultdict(lambda: defaultdict(list))
    sample = _sample(connection, tuned)
    for study_id in sample:
        for (knob, value), slowdown in _slowdowns(connection, study_id).items():
            slowdowns[knob][value].append(slowdown)
    knobs = [
        KnobEffect(knob, [_effect(value, values[value]) for value in sorted(values, key=value_order)])
        for knob, values in sorted(slowdowns.items())
    ]
    knobs.sort(key=lambda knob: -max(effect.slowdown for effect in knob.values))
    return KnobEffects(
        shapes[0].kernel, shapes[0].device, shapes[0].simulated, len(tuned), len(sample), knobs
    )


def _sample(connection: sa.Connection, served: Sequence[int]) -> list[int]:
    """Of evenly spread shapes, the studies that hold their searches: about MAX_TRIALS trials in all."""
    chosen = t.studies.alias()
    shapes = sa.select(chosen.c.shape_id).where(rows.among(chosen.c.id, evenly(served, MAX_SHAPES)))
    query = sa.select(*t.studies.c["shape_id", "id", "ok"]).where(t.studies.c.shape_id.in_(shapes))
    sizes: dict[int, dict[int, int]] = defaultdict(dict)
    for shape_id, study_id, passed in connection.execute(query):
        sizes[shape_id][study_id] = passed
    spread = {last_search(each): max(each.values()) for each in sizes.values()}
    return evenly(sorted(spread), max(2, len(spread) * MAX_TRIALS // (sum(spread.values()) or 1)))


# Only `study_id` is compared in SQL. Given the status too, SQLite may walk that index instead.
_TRIALS = sa.select(*t.trials.c["config", "status", "latency_us"]).where(
    t.trials.c.study_id == sa.bindparam("study")
)


def _slowdowns(connection: sa.Connection, study_id: int) -> dict[tuple[str, Any], float]:
    found = connection.execute(_TRIALS, {"study": study_id}).all()
    timed = sorted([(us, config) for config, status, us in found if status == "ok" and us], reverse=True)
    # Slowest first, so that each value is left with its fastest trial.
    return {setting: us / timed[-1][0] for us, config in timed for setting in rows.config(config).items()}


def _effect(value: Any, slowdowns: list[float]) -> ValueEffect:
    return ValueEffect(value, geometric_mean(slowdowns) or 1.0, len(slowdowns), slowdowns.count(1.0))
