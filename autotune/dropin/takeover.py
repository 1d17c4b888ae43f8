"""Gives our `run` to Triton's own Autotuner, and so to its subclasses, once the program imports Triton.

Triton cannot be imported any sooner: it reads settings, such as TRITON_INTERPRET, that the program may set.
"""

import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType

from tiletune.autotune.dropin.dispatch import run

_MODULE = "triton.runtime.autotuner"


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        module.Autotuner.run = run


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def take_over() -> None:
    if _MODULE in sys.modules:
        sys.modules[_MODULE].Autotuner.run = run
    else:
        sys.meta_path.insert(0, _Finder())
