"""What every launch of an autotuned kernel goes through. Nothing heavy is imported until a key is new."""

import sys
from typing import Any


def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `Autotuner.run`. The key is Triton's own, as libraries fill `tuner.cache` themselves."""
    names = tuner.arg_names
    named = dict(zip(names, args, strict=False), **kwargs)
    if len(tuner.configs) == 1:
        return launch(tuner, tuner.configs[0], named, args, kwargs)
    key = (
        *[named[name] for name in tuner.keys if name in named and name in names],
        *[str(value.dtype) for name, value in named.items() if hasattr(value, "dtype") and name in names],
    )
    if (config := tuner.cache.get(key)) is not None:
        return launch(tuner, config, named, args, kwargs)

    from tiletune.autotune.dropin.first_launch import first_launch

    # After a graph break, torch.compile would go on to trace the tuner itself.
    untraced = sys.modules["torch"].compiler.disable if "torch._dynamo" in sys.modules else lambda f: f
    return untraced(first_launch)(tuner, key, args, kwargs)


def launch(tuner: Any, config: Any, named: dict[str, Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    tuner.best_config = config
    knobs = config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook(named | knobs)
    return tuner.fn.run(*args, **kwargs, **knobs)
