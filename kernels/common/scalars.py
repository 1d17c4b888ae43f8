"""Checks of arguments that are numbers. Each raises with the argument's name."""

import math
import numbers
from typing import Any

from tiletune.autotune.values.errors import InputError


def whole_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    """A tensor is refused: reading one would wait for the device."""
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise InputError(f"{name} must be an integer, not {type(value).__name__}")
    number = int(value)
    if not least <= number <= most:
        raise InputError(f"{name} must be from {least} to {most}, not {number}")
    return number


def finite_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, float | int | numbers.Real):
        raise InputError(f"{name} must be a number, not {type(value).__name__}")
    if not -1e300 <= value <= 1e300:  # type: ignore[operator]
        raise InputError(f"{name} must be finite, not {value}")
    return float(value)


def positive_number(name: str, value: Any) -> float:
    number = finite_number(name, value)
    if number <= 0:
        raise InputError(f"{name} must be above 0, not {value}")
    return number
