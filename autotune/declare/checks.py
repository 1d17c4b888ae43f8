"""Mistakes in the arguments of `tunable`, caught where they are made."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from tiletune.autotune.declare.baselines import Prepared
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import MAX_TEXT


def check_functions(**options: Any) -> None:
    for option, value in options.items():
        if not callable(value) and (value is not None or option in ("inputs", "reference")):
            raise InputError(f"{option}= must be a function, not {value!r:.80}")


def check_options(name: Any, space: Any, default: Any, nearest: Any, baselines: Any) -> None:
    # A name is a part of URLs, and a colon makes the command line read it as `module:name`.
    plain = isinstance(name, str) and name.isprintable() and not set(name) & set(":/")
    if name is not None and not (plain and 0 < len(name) <= MAX_TEXT):
        raise InputError(f"name= must be a short text without ':' or '/', not {name!r:.80}")
    if space is not None and not isinstance(space, Mapping):
        raise InputError("space= must map each knob to its values, as in {'block': [256, 1024]}")
    if not (default is None or callable(default) or isinstance(default, Mapping)):
        raise InputError("default= must be a mapping of knobs, or a function that gives one")
    if isinstance(nearest, str):
        raise InputError(f"nearest= must be a list of fields, as in [{nearest!r}]")
    if baselines is not None and not (
        isinstance(baselines, Mapping)
        and all(callable(b) or isinstance(b, Prepared) for b in baselines.values())
    ):
        raise InputError("baselines= must map names to functions, as in {'torch': torch.mul}")
    if "default" in (baselines or ()):
        raise InputError("a baseline cannot be called 'default': the default configuration is timed as that")


def check_refinements(refinements: Any) -> None:
    if not (isinstance(refinements, list | tuple) and all(map(callable, refinements))):
        raise InputError("refinements= must be a list of functions")


def check_version_prefix(release: Any) -> None:
    if release is not None and not (isinstance(release, str) and re.fullmatch(r"[\w.+!-]{1,128}", release)):
        raise InputError(f"release= must be a short text such as '1.2.0', not {release!r:.80}")


def check_launcher(launch: Any) -> None:
    if not inspect.isfunction(launch):
        raise InputError(
            f"tunable goes on the Python function that launches a kernel, not on a {type(launch).__name__}"
        )
