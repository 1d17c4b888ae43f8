"""What the kernels' torch operators share.

A public function calls its tunable directly, which is the quick way, unless it is being traced. Then it calls
its operator, which looks the configuration up when it runs, with the real sizes.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tiletune.autotune.declare.tunable import Tunable
from tiletune.autotune.values.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])
_REAL = (torch.Tensor, torch.nn.Parameter)


def is_traced(first: Any) -> bool:
    """A tracer that records real tensors, as `make_fx` can, would miss a launch that is no operator."""
    if torch.compiler.is_compiling():
        return True
    if torch._C._is_tracing():  # its graphs lose an operator's writes in place
        raise InputError("torch.jit.trace cannot record a tiletune kernel: use torch.compile or torch.export")
    return is_in_torch_dispatch_mode() or (type(first) not in _REAL and isinstance(first, torch.Tensor))


def constant(value: Any) -> Any:
    """Pins a number that torch.compile made symbolic to its present value, so that a text can hold it."""
    from torch.fx.experimental.symbolic_shapes import (
        guard_scalar,
    )  # slow, and only tracing needs it

    return guard_scalar(value) if isinstance(value, (int, float)) else value


def encode_config(config: Mapping[str, Any] | None) -> str | None:
    """An operator cannot take a mapping."""
    return None if config is None else " ".join([f"{knob}={constant(v)}" for knob, v in config.items()])


def decode_config(text: str | None) -> dict[str, str] | None:
    return None if text is None else dict(pair.split("=", 1) for pair in text.split())


def fronts(kernel: Tunable) -> Callable[[F], F]:
    """Marks a public function as the face of `kernel`, for `tiletune.explain`."""

    def mark(function: F) -> F:
        function.tunable = kernel  # type: ignore[attr-defined]
        return function

    return mark
