"""Python imports this as it starts, so the program's child processes are covered as well."""

import contextlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _start() -> None:
    # A child may be another Python, which has no tiletune.
    with contextlib.suppress(ImportError):
        from tiletune.autotune.dropin.takeover import take_over

        take_over()
    elsewhere = [folder for folder in sys.path if not (Path(folder) / ".." / "takeover.py").exists()]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if hidden and hidden.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
