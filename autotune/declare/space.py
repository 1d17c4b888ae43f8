"""Walking a kernel's search space."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.schema import Schema

MAX_CONFIGS = 1_000_000
# Listing a larger space, and forecasting all of it, would cost more than the trials.
SAMPLED_ABOVE = 20_000
_SAMPLE = 8192


def combinations(space: Mapping[str, Sequence[Any]]) -> Iterator[Config]:
    return (Config(zip(space, values, strict=True)) for values in itertools.product(*space.values()))


def size_of(kernel: str, space: Mapping[str, Sequence[Any]]) -> int:
    if (size := math.prod(map(len, space.values()))) > MAX_CONFIGS:
        raise InputError(f"{kernel} has {size:,} configurations; the limit is {MAX_CONFIGS:,}. Use --set")
    return size


def sample(schema: Schema, shape: Shape, space: Mapping[str, Sequence[Any]]) -> list[Config]:
    """Legal configurations drawn by lot, the same each time. Where few are legal, it finds them all."""
    size, chance, moved = size_of(schema.name, space), random.Random(0), dict[int, int]()

    def shuffled() -> Iterator[Config]:
        """Fisher and Yates's shuffle, one step at a time."""
        for drawn in range(size):
            place = chance.randrange(drawn, size)
            number, moved[place] = moved.get(place, place), moved.pop(drawn, drawn)
            config = {}
            for knob, values in space.items():
                number, digit = divmod(number, len(values))
                config[knob] = values[digit]
            yield Config(config)

    return list(itertools.islice((c for c in shuffled() if schema.allows(c, shape)), _SAMPLE))


def beside(space: Mapping[str, Sequence[Any]], config: Config) -> Iterator[Config]:
    """Those that differ from it in one knob at most."""
    return (config.replace({knob: value}) for knob, values in space.items() for value in values)


def candidates(
    schema: Schema, shape: Shape, fixed: Mapping[str, Sequence[Any]], shortlist: Iterable[Config] | None
) -> list[Config]:
    """The legal configurations, with the knobs in `fixed` held to the values given there."""
    space = {**schema.space, **fixed} if shortlist is None else fixed
    size_of(schema.name, space)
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
