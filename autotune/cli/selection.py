"""The stored results that KERNEL and FIELD=VALUE... pick out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tiletune.autotune.cli.options import pairs
from tiletune.autotune.lookup.targets import stored_name
from tiletune.autotune.values.catalog import builtin_schemas, installed_targets
from tiletune.autotune.values.errors import InputError, unknown
from tiletune.autotune.values.schema import Schema
from tiletune.autotune.values.stored import StoredKernel


def select(
    stored: Mapping[str, StoredKernel], kernel: str, words: list[str] | None
) -> tuple[Schema, dict[str, Any]] | None:
    """The kernel's schema and the fields given. None for a user's kernel that has not been tuned."""
    fields = pairs(words)
    schemas = {name: each.schema for name, each in stored.items()} | builtin_schemas()
    if name := stored_name(kernel, schemas):
        return schemas[name], schemas[name].parse_some(fields)
    place = kernel.rpartition(":")[0]
    if not place and kernel not in installed_targets():
        raise unknown("kernel", kernel, schemas)
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"there is no file {place}, and no kernel from it is stored")
    return None
