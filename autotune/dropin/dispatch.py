"""What every launch of an autotuned kernel goes through. Nothing heavy is imported until a key is new."""

import sys
from collections.abc import Sequence
from typing import Any

_PLAIN = frozenset({int, bool, str, float, type(None)})


def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `Autotuner.run`. The key is Triton's own, as libraries fill `tuner.cache` themselves."""
    names = tuner.arg_names
    positional = dict(zip(names, args, strict=False))
    if len(tuner.configs) == 1:
        return launch(tuner, tuner.configs[0], positional, args, kwargs)
    if not isinstance(tuner.keys, list | tuple):
        tuner.keys = names_in(tuner.keys, names)
    named = positional | kwargs
    key = (
        *[_keyed(named[name]) for name in tuner.keys if name in named and name in names],
        *[str(value.dtype) for name, value in named.items() if hasattr(value, "dtype") and name in names],
    )
    if (config := tuner.cache.get(key)) is not None:
        return launch(tuner, config, positional, args, kwargs)

    from tiletune.autotune.dropin.first_launch import first_launch

    # After a graph break, torch.compile would go on to trace the tuner itself.
    untraced = sys.modules["torch"].compiler.disable if "torch._dynamo" in sys.modules else lambda f: f
    return untraced(first_launch)(tuner, key, args, kwargs)


def launch(tuner: Any, config: Any, positional: dict[str, Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Hooks, heuristics and grids may read `tuner.nargs`."""
    tuner.best_config, tuner.nargs = config, positional
    knobs = config.all_kwargs()
    try:
        if config.pre_hook is not None:
            config.pre_hook(positional | kwargs | knobs)
        return tuner.fn.run(*args, **kwargs, **knobs)
    finally:
        tuner.nargs = None


def names_in(given: Any, arguments: Sequence[str]) -> list[Any]:
    """None is no name. One name may come bare, which Triton takes for a list of its letters."""
    names = [] if given is None else [given] if hasattr(given, "data_ptr") else list(given)
    if all(isinstance(name, str) for name in names) and not set(names) <= set(arguments):
        return [whole] if (whole := "".join(names)) in arguments else names
    return names


def _keyed(value: Any) -> Any:
    """A tensor counts by its sizes. As itself it would be tuned anew each time, and never be freed."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_keyed, value))
    tensor = value.base if hasattr(value, "block_shape") else value
    return (str(tensor.dtype), *getattr(tensor, "shape", ())) if hasattr(tensor, "data_ptr") else value
