"""Launching a compiled kernel again, in a fraction of the host time that Triton's own way takes.

Triton binds and specialises every argument at each launch, and encodes each TMA descriptor afresh. The caller
here vouches that only addresses and numbers change, and so goes straight to Triton's launcher in C. All of
that is private to Triton, so ask `can_relaunch` first.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton

from tiletune.autotune.declare.runtime import INTERPRETING
from tiletune.kernels.common.launching import triton_is_tested

_MOST_MAPS = 256  # a model's layers, each with its own weights
_HOOKS = triton.knobs.runtime


def can_relaunch(compiled: Any) -> bool:
    """`compiled` is what a launch returned. One that was only compiled has no function."""
    return triton_is_tested() and not INTERPRETING and bool(getattr(compiled, "function", None))


def descriptor_layouts(compiled: Any) -> Iterator[dict[str, Any]]:
    """What the compiler chose for each descriptor among the arguments, in their order."""
    return iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())


class TensorMaps(dict[int, Any]):
    """From an address to the encoding of a descriptor like `pattern` that starts there.

    A relaunch takes that in the descriptor's place, and then `sizes_and_strides`.
    """

    def __init__(self, pattern: Any, layout: dict[str, Any]) -> None:
        from triton.backends.nvidia.driver import make_tensordesc_arg

        unused = (None,) * (make_tensordesc_arg.__code__.co_argcount - 2)  # Triton 3.8 takes one more
        self._encode = lambda descriptor: make_tensordesc_arg(descriptor, layout, *unused)
        self._pattern = copy.copy(pattern)
        self._pattern.base = None  # or a kept plan would keep the tensor alive
        _, *self.sizes_and_strides = self._encode(pattern)

    def __missing__(self, address: int) -> Any:
        if len(self) >= _MOST_MAPS:
            self.clear()
        descriptor = object.__new__(type(self._pattern))  # its sizes have been checked
        descriptor.__dict__.update(self._pattern.__dict__, base=SimpleNamespace(data_ptr=lambda: address))
        encoded = self[address] = self._encode(descriptor)[0]
        return encoded


class Changing(NamedTuple):
    """An argument that is made from item `source` of what a relaunch is given.

    It is that tensor's address, its entry in `maps`, or what `convert` makes of the item.
    """

    source: int
    convert: Callable[[Any], Any] | None = None
    maps: TensorMaps | None = None


def relauncher(
    compiled: Any, grid: tuple[int, int, int], device: torch.device, arguments: Sequence[Any]
) -> Callable[[Sequence[Any]], None]:
    """`arguments` are the kernel's, in order: each is fixed or `Changing`."""
    launch = compiled.run.launch
    if inspect.isfunction(launch):  # the layer that encodes descriptors
        launch = inspect.getclosurevars(launch).nonlocals["launcher"]
    # What goes before the kernel's arguments differs by version and vendor, so a dry launch shows it.
    head: list[Any] = []
    dry, placeholder = copy.copy(compiled.run), object()
    dry.launch = lambda *sent: head.extend(sent)
    dry(*grid, placeholder, compiled.function, compiled.packed_metadata, None, None, None)
    packed, at = head[-1] == (), head.index(placeholder)  # since Triton 3.7 they are one last item
    before, after = head[:at], head[at + 1 : -1]
    template = list(arguments) if packed else [*head, *arguments]
    changing = [(place, value) for place, value in enumerate(template) if isinstance(value, Changing)]
    addresses = [(place, value.source) for place, value in changing if value == Changing(value.source)]
    described = [(place, value.source, value.maps) for place, value in changing if value.maps is not None]
    converted = [(place, value.source, value.convert) for place, value in changing if value.convert]
    stream, index = triton.runtime.driver.active.get_current_stream, device.index

    def relaunch(given: Sequence[Any]) -> None:
        filled = template.copy()
        for place, source in addresses:
            filled[place] = given[source].data_ptr()
        for place, source, maps in described:
            filled[place] = maps[given[source].data_ptr()]
        for place, source, convert in converted:
            filled[place] = convert(given[source])
        if packed:
            launch(*before, stream(index), *after, filled)
        else:
            filled[at] = stream(index)
            launch(*filled)

    return relaunch


def is_watched() -> bool:
    """Whether a profiler has hooked Triton's launches, which a relaunch would pass by."""
    hook = _HOOKS.launch_enter_hook
    return bool(getattr(hook, "calls", hook))
