"""The suite that a model's `config.json` implies."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tiletune.autotune.suites.architectures import FAMILIES, Operation, expert_operations, family_of
from tiletune.autotune.suites.entry import Entry, blaming
from tiletune.autotune.suites.experts import expert_layer, has_experts
from tiletune.autotune.suites.formats import in_formats
from tiletune.autotune.suites.model_config import ModelConfig
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.mappings import Shape

DEFAULT_TOKENS = (1, 32, 512)
MAX_TOKEN_COUNTS = 256
_log = logging.getLogger("tiletune")


def model_suite(
    model: str | Path,
    tokens: Sequence[int] | str | None = None,
    tp: int = 1,
    ep: int = 1,
    only: str | None = None,
) -> list[Entry]:
    """Each distinct shape once. `model` is a path or an id; `tokens` may be text, such as "1,32"."""
    counts = Field("--tokens", "ints", minimum=1).parse(DEFAULT_TOKENS if tokens is None else tokens)
    if len(counts) > MAX_TOKEN_COUNTS:
        raise InputError(f"--tokens has {len(counts)} counts; the limit is {MAX_TOKEN_COUNTS}")
    if only is not None:
        Field("--only", "str", choices=("experts",)).parse(only)
    config = ModelConfig.load(model, tp, ep)
    with blaming(config.source):
        dtype = config.dtype()
        operations, notes = in_formats(config, _operations(config, only_experts=only is not None))
    entries: dict[tuple[str, Shape], Entry] = {}
    for operation in operations:
        for count in counts:
            entry = _entry(operation, count, dtype, config.source)
            entries.setdefault((entry.kernel, entry.shape(builtin_schemas()[entry.kernel])), entry)
    for note in notes:
        _log.warning("%s: %s", config.source, note)
    return list(entries.values())


def _operations(config: ModelConfig, only_experts: bool) -> list[Operation]:
    model_type = config.settings.get("model_type")
    family = family_of(config)
    known = f"(known: {', '.join(FAMILIES)})"
    if family is None:
        found = "is missing" if model_type is None else f"{str(model_type)[:80]!r} is an unknown architecture"
        if not has_experts(config):
            raise InputError(f"model_type {found} {known}, and the file describes no experts")
        experts = list(expert_operations(expert_layer(config), "nt"))
        if not only_experts:
            _log.warning(
                "%s: only the routed experts are listed. Attention, RoPE, the router, shared experts, dense "
                "layers and the head are left out, since model_type %s %s",
                config.source,
                found,
                known,
            )
        return experts
    layer = family.experts(config)
    if layer is None and only_experts:
        raise InputError(f"--only experts leaves nothing: this {model_type} model has none")
    if layer is None and config.ep > 1:
        raise InputError(f"--ep {config.ep} splits experts, but this {model_type} model has none")
    experts = list(expert_operations(layer, family.expert_layout)) if layer else []
    return experts if only_experts else [*experts, *family.dense(config)]


def _entry(operation: Operation, tokens: int, dtype: str, source: str) -> Entry:
    name = f"{operation.name}_t{tokens}"
    fields = {operation.count_field: tokens * operation.per_token, **operation.fields}
    fields.setdefault("dtype", dtype)
    return Entry(operation.kernel, fields, name, f"{source}, {name}")
