"""Walking a kernel's search space."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.schema import Schema

MAX_CONFIGS = 1_000_000


def combinations(space: Mapping[str, Sequence[Any]]) -> Iterator[Config]:
    return (Config(zip(space, values, strict=True)) for values in itertools.product(*space.values()))


def candidates(
    schema: Schema, shape: Shape, fixed: Mapping[str, Sequence[Any]], shortlist: Iterable[Config] | None
) -> list[Config]:
    """The legal configurations, with the knobs in `fixed` held to the values given there."""
    space = {**schema.space, **fixed} if shortlist is None else fixed
    if (size := math.prod(map(len, space.values()))) > MAX_CONFIGS:
        raise InputError(
            f"{schema.name} has {size:,} configurations; the limit is {MAX_CONFIGS:,}. Use --set"
        )
    configs: Iterable[Config] = combinations(space)
    if shortlist is not None:
        overrides = list(configs)
        bases = dict.fromkeys(config.replace(overrides[0]) for config in shortlist)
        configs = (base.replace(override) for base in bases for override in overrides)
    return [config for config in configs if schema.allows(config, shape)]


def closest_legal(schema: Schema, shape: Shape | None, start: Config, given: Mapping[str, Any]) -> Config:
    """`start` with the knobs `given`, and as few other changes as make it legal."""
    config = start.replace(given)
    if shape is None:
        return config
    free = [knob for knob in schema.space if knob not in given]
    changes = (
        change
        for count in range(len(free) + 1)
        for knobs in itertools.combinations(free, count)
        for change in combinations({k: [v for v in schema.space[k] if v != config[k]] for k in knobs})
    )
    for change in itertools.islice(changes, MAX_CONFIGS):
        if schema.allows(changed := config.replace(change), shape):
            return changed
    with_given = f" with {Config(given)}" if given else ""
    raise InputError(f"config: no configuration of {schema.name}{with_given} is legal for {shape}")
