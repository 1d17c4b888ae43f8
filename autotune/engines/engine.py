"""What the commands know of an engine. A kernel family lists its own as `ENGINES` in its `engine.py`."""

import functools
import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tiletune.autotune.suites.model_config import ModelConfig
from tiletune.autotune.values import catalog
from tiletune.autotune.values.errors import unknown
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device
from tiletune.autotune.values.schema import Schema

FileEntry = dict[str, Any]


@dataclass(frozen=True)
class FileLayout:
    """Where the installed engine looks for a layer's files, below the folder that its variable names.

    `bundled` is the folder that it comes with. Naming another hides that one's subfolder `hidden`, if any.
    """

    names: tuple[str, ...]
    triton: str
    bundled: Path
    hidden: str | None = None


@dataclass(frozen=True)
class LoadedFiles:
    """What the engine's loader gives. `refused` has the reason for each entry that is no configuration."""

    paths: tuple[str, ...]
    configs: Mapping[int, Config]
    refused: Mapping[int, str]


class Engine(Protocol):
    """Imports neither torch nor the engine itself, except in the two methods that say so."""

    name: str
    title: str
    variable: str
    schema: Schema

    def layer(self, model: ModelConfig, fuse_shared: bool | None) -> tuple[Shape, list[str]]:
        """The experts as the engine holds them on one device, and what the user should know of that."""

    def entries(self, config: Config) -> tuple[FileEntry, ...]:
        """What each file of a layout holds for a configuration."""

    def describe(self, config: Config) -> str: ...

    def flag_advice(self, layer: Shape, device: Device) -> str | None:
        """Where the engine would run some other kernel unless told not to."""

    def layout(self, layer: Shape, device: Device) -> FileLayout:
        """Only in a worker."""

    def loaded(self, layer: Shape, device: Device) -> LoadedFiles:
        """Only in a worker."""


@functools.cache
def engines() -> dict[str, Engine]:
    folders = (folder for folder in catalog.families() if (folder / "engine.py").is_file())
    modules = (importlib.import_module(f"tiletune.kernels.{folder.name}.engine") for folder in folders)
    return {engine.name: engine for module in modules for engine in module.ENGINES}


def engine_named(name: str) -> Engine:
    if name.lower() not in engines():
        raise unknown("engine", name, engines())
    return engines()[name.lower()]
