"""From a Hugging Face `rope_scaling` or `rope_parameters` mapping to the numbers that the kernel needs."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.scalars import finite_number, positive_number

Scaling = Mapping[str, Any]
DEFAULT_BASE = 10_000.0


class Frequencies(NamedTuple):
    """Pair i turns by f = base^(−2i/rotary_dim) radians a position, or by f / factor, or by a blend of them.

    The share that f keeps in the blend is `kept + per_pair·i + per_radian·f`, clamped to 0…1. Every rate is
    then divided by `divisor`, and the result is multiplied by `amplitude`.
    """

    base: float
    factor: float = 1.0
    kept: float = 0.0
    per_pair: float = 0.0
    per_radian: float = 0.0
    amplitude: float = 1.0
    divisor: float = 1.0


def check_scaling(scaling: Any) -> Scaling:
    if scaling is not None and not isinstance(scaling, Mapping):
        raise InputError(f"scaling must be a mapping such as rope_parameters, not {type(scaling).__name__}")
    return scaling or {}


def partial_width(scaling: Scaling, head_dim: int) -> int | None:
    if scaling.get("partial_rotary_factor") is None or _kind(scaling) == "proportional":
        return None
    return int(head_dim * _number(scaling, "partial_rotary_factor"))


def frequencies(base: float | None, scaling: Scaling, rotary_dim: int) -> Frequencies:
    given = DEFAULT_BASE if base is None else positive_number("base", base)
    theta = _number(scaling, "rope_theta", given)
    if base is not None and theta != given:
        raise InputError(f"base is {base}, but scaling has rope_theta {theta}")
    kind = _kind(scaling)
    if kind is None and any(value is not None and name not in _TYPELESS for name, value in scaling.items()):
        raise InputError(f"scaling has no rope_type; its keys are {', '.join(map(str, scaling))}")
    if kind not in (None, *_TYPES):
        raise InputError(f"scaling has rope_type {kind!r}; it must be one of {', '.join(_TYPES)}")
    return _TYPES[kind or "default"](theta, scaling, rotary_dim)


def _kind(scaling: Scaling) -> Any:
    return scaling.get("rope_type") or scaling.get("type")


def _number(scaling: Scaling, name: str, default: float | None = None) -> float:
    if scaling.get(name) is not None:
        return positive_number(f"{name} in scaling", scaling[name])
    if default is None:
        raise InputError(f"scaling needs {name}")
    return default


def _proportional(base: float, scaling: Scaling, rotary_dim: int) -> Frequencies:
    """Pairs and rates are those of the whole head, but only the first pairs turn: a step to a rate of 0."""
    proportion = _number(scaling, "partial_rotary_factor", 1)
    if proportion > 1:
        raise InputError(f"scaling has partial_rotary_factor {proportion}; it must be at most 1")
    turning = proportion * rotary_dim // 2
    return Frequencies(base, math.inf, kept=turning, per_pair=-1.0, divisor=_number(scaling, "factor", 1))


def _llama3(base: float, scaling: Scaling, rotary_dim: int) -> Frequencies:
    """The blend is linear in the turns that a pair makes over the original context."""
    low, high = _number(scaling, "low_freq_factor"), _number(scaling, "high_freq_factor")
    if high < low:
        raise InputError(f"scaling has high_freq_factor {high}, which is below low_freq_factor, {low}")
    turns_per_radian = _number(scaling, "original_max_position_embeddings") / math.tau
    span = high - low or 1e-12  # equal factors, as in Llama 4, make a step
    return Frequencies(base, _number(scaling, "factor"), kept=-low / span, per_radian=turns_per_radian / span)


def _yarn(base: float, scaling: Scaling, rotary_dim: int) -> Frequencies:
    """The blend is linear in i, between the pairs that turn beta_fast and beta_slow times in the context."""
    if base == 1:
        raise InputError("base cannot be 1 with yarn scaling")
    factor, context = _number(scaling, "factor"), _number(scaling, "original_max_position_embeddings")
    first, last = (
        rotary_dim / 2 * math.log(context / (math.tau * turns), base)
        for turns in (_number(scaling, "beta_fast", 32), _number(scaling, "beta_slow", 1))
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    span = last - first or 0.001
    amplitude = _number(scaling, "attention_factor", _yarn_amplitude(scaling, factor))
    return Frequencies(base, factor, kept=1 + first / span, per_pair=-1 / span, amplitude=amplitude)


def _yarn_amplitude(scaling: Scaling, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = (
        finite_number(f"{n} in scaling", scaling.get(n) or 0) for n in ("mscale", "mscale_all_dim")
    )
    return (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth


_TYPELESS = ("rope_theta", "partial_rotary_factor")
_TYPES: dict[str, Callable[[float, Scaling, int], Frequencies]] = {
    "default": lambda base, scaling, rotary_dim: Frequencies(base),
    "linear": lambda base, scaling, rotary_dim: Frequencies(base, divisor=_number(scaling, "factor")),
    "llama3": _llama3,
    "proportional": _proportional,
    "yarn": _yarn,
}
