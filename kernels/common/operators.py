"""What the kernels' torch operators share.

A public function calls its tunable directly, which is the quick way, unless it is being traced. Then it calls
its operator, which looks the configuration up when it runs, with the real sizes.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from tiletune.autotune.declare.tunable import Tunable

F = TypeVar("F", bound=Callable[..., Any])
_REAL = (torch.Tensor, torch.nn.Parameter)


def is_traced(first: Any) -> bool:
    return torch.compiler.is_compiling() or (type(first) not in _REAL and isinstance(first, torch.Tensor))


def encode_config(config: Mapping[str, Any] | None) -> str | None:
    """An operator cannot take a mapping."""
    return None if config is None else " ".join([f"{knob}={value}" for knob, value in config.items()])


def decode_config(text: str | None) -> dict[str, str] | None:
    return None if text is None else dict(pair.split("=", 1) for pair in text.split())


def fronts(kernel: Tunable) -> Callable[[F], F]:
    """Marks a public function as the face of `kernel`, for `tiletune.explain`."""

    def mark(function: F) -> F:
        function.tunable = kernel  # type: ignore[attr-defined]
        return function

    return mark
