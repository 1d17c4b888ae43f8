"""`tiletune.triton_autotune`."""

from collections.abc import Callable, Sequence
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from tiletune.autotune.dropin import dispatch


class CheckingAutotuner(Autotuner):
    """Being Triton's class with Triton's attributes is what lets `torch.compile` accept it."""

    run = dispatch.run


def triton_autotune(
    configs: Sequence[triton.Config],
    key: Sequence[str],
    prune_configs_by: dict[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
) -> Callable[[Any], CheckingAutotuner]:
    """`triton.autotune`, but configurations compile in parallel, vote on the result, and are stored.

    The next process tunes nothing, whatever `cache_results` says.
    """
    options = (pre_hook, post_hook, prune_configs_by, warmup, rep, use_cuda_graph, do_bench, cache_results)

    def decorate(fn: Any) -> CheckingAutotuner:
        keys, zeroed, restored = (
            dispatch.names_in(given, fn.arg_names) for given in (key, reset_to_zero, restore_value)
        )
        # Triton 3.9 refuses here what earlier releases run. The first launch says what is wrong with a name.
        known = (
            [name for name in names if isinstance(name, str) and name in fn.arg_names]
            for names in (keys, zeroed, restored)
        )
        tuner = CheckingAutotuner(fn, fn.arg_names, configs, *known, *options)
        tuner.keys, tuner.reset_to_zero, tuner.restore_value = keys, zeroed, restored
        return tuner

    return decorate
