"""Gives our `run` to Triton's own Autotuner, and so to its subclasses, once the program imports Triton.

Python imports this as it starts, so the program's child processes are covered as well. Triton cannot be
imported any sooner: it reads settings, such as TRITON_INTERPRET, that the program may set.
"""

import contextlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

_AUTOTUNER_MODULE = "triton.runtime.autotuner"


def _replace_run(module: ModuleType) -> None:
    # A child may be another Python, which has no tiletune.
    with contextlib.suppress(ImportError):
        from tiletune.autotune.dropin.dispatch import run

        module.Autotuner.run = run


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _replace_run(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _AUTOTUNER_MODULE else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def _run_hidden_sitecustomize() -> None:
    """The one that Python would have found. Under nested commands ours can be on the path twice."""
    elsewhere = [folder for folder in sys.path if Path(folder).parts[-2:] != Path(__file__).parts[-3:-1]]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if hidden and hidden.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)


if __name__ == "sitecustomize":
    if _AUTOTUNER_MODULE in sys.modules:
        _replace_run(sys.modules[_AUTOTUNER_MODULE])
    else:
        sys.meta_path.insert(0, _Finder())
    _run_hidden_sitecustomize()
