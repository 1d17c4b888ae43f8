"""The suite that a model's `config.json` implies."""

from collections.abc import Sequence
from pathlib import Path

from tiletune.autotune.suites.architectures import ARCHITECTURES, Operation
from tiletune.autotune.suites.entry import Entry, blaming
from tiletune.autotune.suites.model_config import ModelConfig
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.mappings import Shape

DEFAULT_TOKENS = (1, 32, 512)
MAX_TOKEN_COUNTS = 256


def model_suite(
    path: str | Path, tokens: Sequence[int] | str | None = None, tp: int = 1, ep: int = 1
) -> list[Entry]:
    """Each distinct shape once. `path` is the file or its folder; `tokens` may be text, such as "1,32"."""
    counts = Field("--tokens", "ints", minimum=1).parse(DEFAULT_TOKENS if tokens is None else tokens)
    if len(counts) > MAX_TOKEN_COUNTS:
        raise InputError(f"--tokens has {len(counts)} counts; the limit is {MAX_TOKEN_COUNTS}")
    config = ModelConfig.load(
        Path(path), Field("--tp", minimum=1).parse(tp), Field("--ep", minimum=1).parse(ep)
    )
    with blaming(str(config.path)):
        operations, dtype = _operations(config), _dtype(config)
    entries: dict[tuple[str, Shape], Entry] = {}
    for operation in operations:
        for count in counts:
            entry = _entry(operation, count, dtype, config.path)
            entries.setdefault((entry.kernel, entry.shape(builtin_schemas()[entry.kernel])), entry)
    return list(entries.values())


def _operations(config: ModelConfig) -> list[Operation]:
    family = config.settings.get("model_type")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        found = "is missing" if family is None else f"{str(family)[:80]!r} is an unknown architecture"
        raise InputError(f"model_type {found} (known: {', '.join(ARCHITECTURES)})")
    return list(ARCHITECTURES[family](config))


def _dtype(config: ModelConfig) -> str:
    name = config.spelling("dtype", "torch_dtype")
    return Field(name, "dtype", choices=("bf16", "f16", "f32")).parse(config.settings.get(name) or "bf16")


def _entry(operation: Operation, tokens: int, dtype: str, file: Path) -> Entry:
    name = f"{operation.name}_t{tokens}"
    fields = {operation.count_field: tokens * operation.per_token, **operation.fields}
    fields.setdefault("dtype", dtype)
    return Entry(operation.kernel, fields, name, f"{file}, {name}")
