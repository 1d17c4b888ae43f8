"""Baselines: other ways to do a kernel's work, timed beside it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Prepared:
    """A baseline with set-up that should not be timed.

    `prepare` takes the kernel's arguments and returns the function to time, which takes none, or returns None
    where the baseline does not apply. One that is `slow` to prepare is timed by `bench` but not by `tune`.
    """

    prepare: Callable[..., Callable[[], Any] | None]
    slow: bool = False


BaselineFunction = Callable[..., Any] | Prepared
