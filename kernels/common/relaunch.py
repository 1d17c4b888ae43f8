"""Launching a compiled kernel again, in a fraction of the host time that Triton's own way takes.

Triton binds and specialises every argument at each launch, and encodes each TMA descriptor afresh. The caller
here vouches that only addresses and numbers change, and so goes straight to Triton's launcher in C.
"""

import copy
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.nvidia.driver import make_tensordesc_arg

_MOST_MAPS = 256  # a model's layers, each with its own weights
_HOOKS = triton.knobs.runtime


class TensorMaps(dict[int, list[Any]]):
    """From an address to the launch arguments of a descriptor that starts there."""

    def __init__(self, pattern: Any, metadata: dict[str, Any]) -> None:
        self._pattern, self._metadata = pattern, metadata

    def __missing__(self, address: int) -> list[Any]:
        if len(self) >= _MOST_MAPS:
            self.clear()
        (descriptor,) = self._pattern[SimpleNamespace(data_ptr=lambda: address)]
        unused = (None,) * (make_tensordesc_arg.__code__.co_argcount - 2)  # Triton 3.8 takes one more
        arguments = self[address] = make_tensordesc_arg(descriptor, self._metadata, *unused)
        return arguments


def relauncher(compiled: Any, grid: tuple[int, int, int], device: torch.device) -> Callable[[Any], None]:
    """A function of the kernel's arguments. Pointers may be addresses; descriptors come from `TensorMaps`."""
    launch = compiled.run.launch
    if inspect.isfunction(launch):  # the layer that encodes descriptors
        launch = inspect.getclosurevars(launch).nonlocals["launcher"]
    # What goes before the kernel's arguments differs by version and vendor, so a dry launch shows it.
    sent: list[Any] = []
    dry, placeholder = copy.copy(compiled.run), object()
    dry.launch = lambda *arguments: sent.extend(arguments)
    dry(*grid, placeholder, compiled.function, compiled.packed_metadata, None, None, None)
    packed = sent[-1] == ()  # since Triton 3.7 they are one tuple
    at = sent.index(placeholder)
    before, after = tuple(sent[:at]), tuple(sent[at + 1 : len(sent) - packed])
    stream, index = triton.runtime.driver.active.get_current_stream, device.index
    if packed:
        return lambda arguments: launch(*before, stream(index), *after, arguments)
    return lambda arguments: launch(*before, stream(index), *after, *arguments)


def is_watched() -> bool:
    """Whether a profiler has hooked Triton's launches, which a relaunch would pass by."""
    hook = _HOOKS.launch_enter_hook
    return bool(getattr(hook, "calls", hook))
