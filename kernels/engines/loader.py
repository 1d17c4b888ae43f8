"""Asking an engine's own loader what it would run."""

import contextlib
import dataclasses
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from triton.backends.amd.compiler import HIPOptions
from triton.backends.nvidia.compiler import CUDAOptions

from tiletune.autotune.declare import runtime
from tiletune.autotune.engines.counts import nearest
from tiletune.autotune.engines.engine import Engine, FileEntry, FileLayout, LoadedFiles
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device
from tiletune.kernels.engines.entries import down_entry, main_entry

Table = Mapping[int, Any] | None


class Loader(ABC):
    engine: Engine

    @abstractmethod
    def _module(self) -> ModuleType:
        """The one with `get_moe_configs`."""

    @abstractmethod
    def _kernel(self) -> Any: ...

    @abstractmethod
    def _outside_a_server(self, device_name: str | None) -> contextlib.AbstractContextManager[Any]:
        """Within it the loader works, and takes the device to have that name if one is given."""

    @abstractmethod
    def _tables(self, layer: Shape) -> tuple[Table, Table]:
        """The main file's entries, and those of the down file where that is used."""

    @abstractmethod
    def _default(self, shape: Shape) -> FileEntry: ...

    @abstractmethod
    def _layout(self, layer: Shape) -> FileLayout: ...

    @abstractmethod
    def _config(self, main: Any, down: Any) -> Config: ...

    def layout(self, layer: Shape, device: Device) -> FileLayout:
        with self._on(device):
            return self._layout(layer)

    def default(self, shape: Shape, device: Device) -> Config:
        with self._on(device):
            return self._config(self._default(shape), None)

    def loaded(self, layer: Shape, device: Device) -> LoadedFiles:
        opened: list[str] = []

        def noting(path: str, *args: Any, **kwargs: Any) -> Any:
            opened.append(path)
            return open(path, *args, **kwargs)  # noqa: PTH123

        self._module().get_moe_configs.cache_clear()
        with self._on(device), mock.patch.object(self._module(), "open", noting, create=True):
            try:
                main, down = self._tables(layer)
            except (OSError, ValueError, AttributeError, TypeError) as error:
                what = opened[-1] if opened else f"what {self.engine.variable} names"
                raise InputError(f"{self.engine.title} cannot load {what}: {error}") from None
        configs, refused = {}, {}
        # The down file's counts need not be the main one's. A count below 1 is nearest only where 1 is.
        for count in sorted({max(count, 1) for count in (*main, *(down or ()))}) if main else ():
            try:
                config = self._config(nearest(main or {}, count), nearest(down, count) if down else None)
                self._refuse_unknown_keys(config)
                configs[count] = config
            except InputError as error:
                refused[count] = str(error)
        return LoadedFiles(tuple(dict.fromkeys(opened)) if main else (), configs, refused)

    def _refuse_unknown_keys(self, config: Config) -> None:
        """A launch on a GPU raises for them, but the interpreter would pass them over."""
        options = (
            field.name for backend in (CUDAOptions, HIPOptions) for field in dataclasses.fields(backend)
        )
        if unknown := {*main_entry(config), *down_entry(config)} - {*self._kernel().arg_names, *options}:
            raise InputError(f"{self.engine.title}'s kernel takes no {', '.join(sorted(unknown))}")

    def rivals(self, shape: Shape, device: Device) -> dict[str, Config]:
        """The entries of the bundled file, and of the user's own where the engine's variable leads to one."""
        with mock.patch.dict(os.environ):
            os.environ.pop(self.engine.variable, None)
            found = {"bundled": self.loaded(shape, device)}
        if (own := self.loaded(shape, device)).configs != found["bundled"].configs:
            found["loaded"] = own
        tokens = shape["tokens"]
        return {name: nearest(files.configs, tokens) for name, files in found.items() if files.configs}

    @contextlib.contextmanager
    def _on(self, device: Device) -> Iterator[None]:
        """The engine may have its own name for a card that is here, as on ROCm or under MIG."""
        has_gpu = not runtime.INTERPRETING and torch.cuda.is_available()
        is_here = has_gpu and torch.cuda.get_device_name(0) == device.name
        with self._outside_a_server(None if is_here else device.name):
            yield


def dtype_name(layer: Shape) -> str | None:
    """As both engines' file names have it."""
    return None if layer["fp8"] == "none" else "fp8_w8a8"


def block_of(layer: Shape) -> list[int] | None:
    return list(layer["block"]) if "block" in layer else None
