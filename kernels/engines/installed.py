"""Importing an engine's internals, which no release of it promises to keep."""

import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from tiletune.autotune.declare import runtime
from tiletune.autotune.declare.loading import explain_error
from tiletune.autotune.values.errors import KernelError


@dataclass(frozen=True)
class Package:
    name: str
    title: str
    tested: str

    def module(self, path: str, calls: Mapping[str, str]) -> ModuleType:
        """`calls` has the names that are used, each with the keywords that it is called with, if any."""
        module = self._imported(f"{self.name}.{path}")
        for name, keywords in calls.items():
            if not hasattr(module, name):
                raise self._moved(f"{module.__name__} has no {name}")
            try:
                if keywords:
                    inspect.signature(getattr(module, name)).bind(**dict.fromkeys(keywords.split()))
            except TypeError as error:
                raise self._moved(f"{name} takes other arguments: {error}") from None
        return module

    def release(self, kernels: ModuleType) -> str:
        """With a hash of the kernel's file, which a checkout of the engine can change within one release."""
        source = hashlib.sha256(Path(inspect.getfile(kernels)).read_bytes()).hexdigest()
        return f"{re.sub(r'[^0-9A-Za-z.+]', '_', self._version)}-{source[:8]}"

    @property
    def _version(self) -> str:
        try:
            return importlib.metadata.version(self.name)
        except importlib.metadata.PackageNotFoundError:
            return "unreleased"

    def _imported(self, name: str) -> ModuleType:
        if importlib.util.find_spec(self.name) is None:
            raise KernelError(
                f"{self.title} is not installed here. tiletune tunes the installed engine's own kernel: "
                f"install tiletune where {self.title} runs"
            )
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if runtime.INTERPRETING:  # else vLLM finds no driver, and puts a stand-in in Triton's place
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        try:
            return importlib.import_module(name)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
                raise self._moved(f"there is no module {error.name}") from None
            raise KernelError(
                f"{self.title} {self._version} cannot be imported: {explain_error(error)}"
            ) from None
        finally:
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            os.environ |= {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}

    def _moved(self, what: str) -> KernelError:
        return KernelError(
            f"{self.title} {self._version} has moved what tiletune calls: {what}. "
            f"This tiletune was tested with {self.title} {self.tested}"
        )
