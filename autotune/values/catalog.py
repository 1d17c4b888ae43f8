"""The kernels that are installed, found without importing any of them."""

import functools
import importlib
import importlib.metadata
import importlib.resources
from importlib.resources.abc import Traversable

from tiletune.autotune.values.schema import Schema

ENTRY_POINTS = "tiletune.kernels"


def families() -> list[Traversable]:
    """The folders of the built-in kernel families. Each has a `schema.py`, and may hold data."""
    folders = (importlib.resources.files("tiletune") / "kernels").iterdir()
    return sorted((folder for folder in folders if (folder / "schema.py").is_file()), key=lambda f: f.name)


@functools.cache
def builtin_schemas() -> dict[str, Schema]:
    modules = (importlib.import_module(f"tiletune.kernels.{folder.name}.schema") for folder in families())
    return {schema.name: schema for module in modules for schema in module.SCHEMAS}


def installed_targets() -> dict[str, str]:
    """Name to `module:name`, for the built-in kernels and those that other packages register."""
    plugins = {point.name: point.value for point in importlib.metadata.entry_points(group=ENTRY_POINTS)}
    return plugins | {name: schema.target for name, schema in builtin_schemas().items()}
