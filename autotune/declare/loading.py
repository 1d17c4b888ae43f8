"""Importing a kernel by its name, by `module:name` or by `file.py:name`."""

import functools
import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from tiletune.autotune.declare.tunable import Tunable
from tiletune.autotune.values.catalog import installed_targets
from tiletune.autotune.values.errors import InputError, KernelError, unknown
from tiletune.autotune.values.mappings import digest


@functools.cache
def load(target: str) -> Tunable:
    if ":" not in target:
        targets = installed_targets()
        if target not in targets:
            raise unknown("kernel", target, targets)
        target = targets[target]
    place, _, name = target.rpartition(":")
    if not place:
        raise InputError(f"{target}: name a kernel as file.py:name or module:name")
    kernels = declared_in(place)
    for attribute, kernel in kernels.items():
        if name in (attribute, kernel.schema.name):
            return kernel
    raise unknown(f"tunable kernel in {place}:", name, kernels)


def declared_in(place: str) -> dict[str, Tunable]:
    """The tunable kernels of a file or module, by the names that it binds them to."""
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"{place}: no such file")
    try:
        module = _import_file(Path(place).resolve()) if place.endswith(".py") else _import_module(place)
    except KernelError:  # it says itself what is missing
        raise
    except SystemExit as error:
        raise KernelError(
            f"importing {place} failed: {explain_error(error)}; "
            'put what should run only as a script under `if __name__ == "__main__":`'
        ) from None
    except Exception as error:
        raise KernelError(f"importing {place} failed: {explain_error(error)}") from None
    return {name: value for name, value in vars(module).items() if isinstance(value, Tunable)}


def _import_module(name: str) -> ModuleType:
    """The working directory's own package goes before an installed one, perhaps another checkout's."""
    top = name.partition(".")[0]
    for folder in (Path.cwd(), Path.cwd() / "src"):
        if top not in sys.modules and (
            (folder / top / "__init__.py").is_file() or (folder / f"{top}.py").is_file()
        ):
            sys.path.insert(0, str(folder))
            break
    if (here := os.curdir) not in sys.path:
        sys.path.append(here)
    return importlib.import_module(name)


@functools.cache
def _import_file(path: Path) -> ModuleType:
    """As `python file.py` would: the file's neighbours can be imported."""
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{digest(str(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    # Cached bytecode would hide an edit made within the second that keeps the file's size.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def explain_error(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's own code that it passed."""
    own = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(part in frame.filename for part in ("-packages", "<frozen", "/lib/python", "/autotune/"))
    ]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    return f"{kind}{' '.join(str(error).split())[:400]}{place}"
