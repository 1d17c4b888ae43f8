"""`key`, `top_k`, `reset_to_zero` and `restore_value`, with the cases that Triton's own tuner trips over."""

import contextlib
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import triton
from triton.runtime.autotuner import Autotuner

from tiletune.autotune.dropin.arguments import tensors_among
from tiletune.autotune.dropin.dispatch import names_in
from tiletune.autotune.values.errors import InputError, unknown
from tiletune.autotune.values.releases import is_release, is_tested_triton

# On any other release, configurations compile one by one, and every argument is taken to be written.
IS_TESTED_TRITON = is_tested_triton(triton.__version__)
# Later releases do not benchmark the one configuration that pruning leaves, and so zero nothing.
ZEROES_FOR_A_SOLE_CONFIGURATION = any(is_release(triton.__version__, old) for old in ("3.6", "3.7"))


def warn_of_unknown_keys(tuner: Any) -> None:
    for name in tuner.keys:
        if not isinstance(name, str) or name not in tuner.arg_names:
            warnings.warn(f"{_complaint(tuner, 'key', name)}. It is ignored.", RuntimeWarning, stacklevel=1)


def _complaint(tuner: Any, option: str, name: Any) -> str:
    subject = f"the {option} of {tuner.base_fn.__name__}"
    if not isinstance(name, str):
        return f"{subject} holds a {type(name).__name__}, where an argument's name belongs"
    return f"{subject} names an {unknown('argument', name, tuner.arg_names)}"


def pruned(tuner: Any, kwargs: dict[str, Any]) -> list[triton.Config]:
    """Through the tuner's own method, which a subclass or another release may have changed."""
    changes: dict[str, Any] = {}
    if early := tuner.early_config_prune:
        changes["early_config_prune"] = lambda *args, **named: list(early(*args, **named) or ())
    if tuner.perf_model:
        changes["configs_top_k"] = _top_k(tuner)
    with _replaced(tuner, changes):
        return list(tuner.prune_configs(kwargs))


def _top_k(tuner: Any) -> int | float:
    """A share is left to Triton, whose releases differ in what it is a share of."""
    top_k, count = tuner.configs_top_k, len(tuner.configs)
    if top_k is None:
        return count
    if isinstance(top_k, numbers.Integral) and top_k:
        return int(top_k)
    if isinstance(top_k, numbers.Real) and (share := float(top_k)) > 0:
        if share <= 1:
            return share if int(count * share) else 1
        if share.is_integer():
            return int(share)
    raise InputError(
        f"the top_k of {tuner.base_fn.__name__} is {top_k!r}: give a number of configurations, "
        "or a share above 0 and up to 1.0"
    )


def has_own_hooks(tuner: Any) -> bool:
    return not (_is_default(tuner.pre_hook) and _is_default(tuner.post_hook))


def _is_default(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "__module__", None) in (Autotuner.__module__, __name__)


@contextlib.contextmanager
def default_hooks(tuner: Any, restore: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Stands in for the hooks that Triton makes of `reset_to_zero` and `restore_value`, which copy tensors.

    `restore` must put back all that a launch writes.
    """
    changes: dict[str, Any] = {}
    if _is_default(tuner.pre_hook):
        names = _argument_names(tuner, "reset_to_zero")
        changes["pre_hook"] = lambda named, reset_only=False: _zero(names, named)
    if _is_default(tuner.post_hook):
        is_wanted = bool(_argument_names(tuner, "restore_value"))
        changes["post_hook"] = lambda named, exception: restore() if is_wanted else None
    with _replaced(tuner, changes):
        yield


def _argument_names(tuner: Any, option: str) -> list[str]:
    names = names_in(getattr(tuner, option), tuner.arg_names)
    for name in names:
        if not isinstance(name, str) or name not in tuner.arg_names:
            raise InputError(_complaint(tuner, option, name))
    return names


def _zero(names: list[str], named: Mapping[str, Any]) -> None:
    for tensor in tensors_among({name: named.get(name) for name in names}):
        tensor.bits.zero_()


def _replaced(tuner: Any, changes: dict[str, Any]) -> contextlib.AbstractContextManager:
    return mock.patch.multiple(tuner, **changes) if changes else contextlib.nullcontext()
