"""The names that a checkpoint gives a model's matrices, and the lists in `config.json` that pick some."""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Iterator

from tiletune.autotune.suites.model_config import ModelConfig
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field

EXPERTS, SHARED_EXPERTS = "experts", "shared_experts"
_ROOTS = ("model", "model.language_model", "language_model.model", "backbone")
_HOLDERS = ("mlp", "block_sparse_moe", "feed_forward", "mixer", "moe")
_LEAVES = {
    EXPERTS: ("experts.0.down_proj", "experts.down_proj", "experts.0.w2"),
    SHARED_EXPERTS: ("shared_experts.down_proj", "shared_expert.down_proj"),
}
_MOST_LAYERS = 256


class NameList:
    """An item is some whole parts of a dotted name, a pattern with `*`, or `re:` and a regular expression."""

    def __init__(self, field: str, items: object) -> None:
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise InputError(f"{field} must be a list of modules' names")
        self._items: list[str] = items
        self._plain = {item.strip(".").removesuffix(".weight") for item in items}
        try:
            self._patterns = [re.compile(source) for source in _expressions(items)]
        except re.error as error:
            raise InputError(f"{field} has a pattern that is no regular expression: {error}") from None
        self._field = field

    def _has(self, name: str) -> bool:
        parts = name.split(".")
        spans = itertools.combinations(range(len(parts) + 1), 2)
        return any(".".join(parts[start:end]) in self._plain for start, end in spans) or any(
            pattern.match(name) for pattern in self._patterns
        )

    def picks(self, module: str, layers: Iterable[int]) -> list[bool]:
        """For each layer. `module` is a name within a layer, or EXPERTS or SHARED_EXPERTS."""
        if module not in _LEAVES:
            return [self._has_any(layer, [module]) for layer in layers]
        # Some models have an MLP beside their experts, so `mlp` alone does not name those.
        by_name = NameList(self._field, [item for item in self._items if "expert" in item])
        held = [[f"{holder}.{leaf}" for leaf in _LEAVES[module]] for holder in _HOLDERS]
        return [
            any(by_name._has_any(layer, names) for names in held)
            or all(self._has_any(layer, names) for names in held)
            for layer in layers
        ]

    def _has_any(self, layer: int, names: list[str]) -> bool:
        return bool(self._items) and any(
            self._has(f"{root}.layers.{layer}.{name}") for root in _ROOTS for name in names
        )


def layers_with(config: ModelConfig, module: str) -> list[int]:
    layers = list(range(min(config.size("num_hidden_layers", 1, minimum=0), _MOST_LAYERS)))
    if module in _LEAVES or module.startswith("mlp."):
        first, step = (
            config.size("first_k_dense_replace", 0, minimum=0),
            config.size("decoder_sparse_step", 1),
        )
        listed = config.settings.get("mlp_only_layers")
        dense = set(Field("mlp_only_layers", "ints").parse(listed) if listed else ())
        dense |= {layer for layer in layers if layer < first or (layer + 1) % step}
        layers = [layer for layer in layers if (layer in dense) != (module in _LEAVES)] or layers
    return layers or [0]


def _expressions(items: list[str]) -> Iterator[str]:
    yield from (item.removeprefix("re:") for item in items if item.startswith("re:"))
    starred = [item for item in items if "*" in item and not item.startswith("re:")]
    if starred:
        yield "|".join(fnmatch.translate(item + below) for item in starred for below in ("", ".*"))
