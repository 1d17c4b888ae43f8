"""What the database knows of a kernel's other shapes, devices and versions."""

import math
from dataclasses import dataclass, replace
from typing import Any

from tiletune.autotune.lookup.index import distance
from tiletune.autotune.search.space import SearchSpace
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Study
from tiletune.autotune.values.schema import Schema

_CONSIDERED, _READ = 200, 3
_OTHER_FIELD, _OTHER_DEVICE, _OTHER_SOFTWARE = 1.0, 1.5, 0.25


@dataclass(frozen=True)
class Priors:
    """`latencies` come nearest first. `compiled` are likely to be in Triton's cache."""

    latencies: list[dict[Config, float]]
    compiled: set[Config]


def read_priors(store: Store, schema: Schema, study: Study) -> Priors:
    related = [
        s for s in store.related_studies(study, _CONSIDERED) if s.device.simulated == study.device.simulated
    ]
    schema = replace(schema, nearest=schema.sizes)
    priors = Priors([], set())
    for other in sorted(related, key=lambda other: _remoteness(schema, study, other))[:_READ]:
        passed = {t.config: t.latency_us for t in store.study_trials(other) if t.ok and t.latency_us}
        priors.latencies.append(passed)
        if (other.version, other.device, other.environment) == (
            study.version,
            study.device,
            study.environment,
        ):
            priors.compiled.update(passed)
    return priors


def refinement_space(
    configs: list[Config], budget: int, priors: Priors, compiled: set[Config]
) -> SearchSpace:
    """A search in which few knobs vary. Only those are matched: other shapes had other leaders."""
    varying = [knob for knob in configs[0] if any(config[knob] != configs[0][knob] for config in configs)]

    def part(config: Config) -> tuple[Any, ...]:
        return tuple(map(config.get, varying))

    ours, built = {part(config): config for config in configs}, set(map(part, list(compiled)))
    hints = [
        {
            ours[part(c)]: prior[c]
            for c in sorted(prior, key=prior.__getitem__, reverse=True)
            if part(c) in ours
        }
        for prior in priors.latencies
    ]
    return SearchSpace(configs, budget, priors=hints, ranking=configs, is_compiled=lambda c: part(c) in built)


def _remoteness(schema: Schema, study: Study, other: Study) -> float:
    """Unlike a nearest answer, a hint may cross a dtype or a layout: it is only a place to start."""
    ours, theirs = schema.visible(study.shape), schema.visible(other.shape)
    crossed = {name: v for name, v in ours.items() if name not in schema.nearest and theirs.get(name) != v}
    apart = distance(schema, ours, theirs.replace(crossed))
    return (
        (math.inf if apart is None else apart)
        + _OTHER_FIELD * len(crossed)
        + _OTHER_DEVICE * (other.device != study.device)
        + _OTHER_SOFTWARE * ((other.version, other.environment) != (study.version, study.environment))
    )
