"""Tensors as they were before any launch, so that changes can be seen and undone."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tiletune.autotune.dropin.arguments import TensorArgument, leaves, span

T = TypeVar("T")


def where_it_fits(operation: Callable[..., T], *tensors: torch.Tensor) -> T:
    """On the first tensor's device, or on the host if that is full."""
    try:
        return operation(*(tensor.to(tensors[0].device) for tensor in tensors))
    except torch.OutOfMemoryError:
        return operation(*(tensor.cpu() for tensor in tensors))


@dataclass(frozen=True, eq=False)
class SavedTensor(TensorArgument):
    """`before` is a flat copy of the bits."""

    before: torch.Tensor

    def copy(self) -> torch.Tensor:
        return _copy(self.bits)

    def has_changed(self) -> bool:
        return not where_it_fits(torch.equal, self.before.view(self.bits.shape), self.bits)

    def restore(self) -> None:
        self.bits.copy_(self.before.view(self.bits.shape))

    def invert(self) -> None:
        """Gives each element a value other than it had."""
        self.bits.copy_(where_it_fits(torch.bitwise_not, self.before).view(self.bits.shape))

    def written_since_inverted(self) -> torch.Tensor:
        """A flat mask."""
        before = self.before.view(self.bits.shape)
        return where_it_fits(lambda old, new: (old != ~new).reshape(-1), before, self.bits)


class SavedTensors:
    """Holds copies of those `arguments` that it is told to watch."""

    def __init__(self, arguments: Sequence[TensorArgument]) -> None:
        self.arguments = list(arguments)
        self.watched: dict[TensorArgument, SavedTensor] = {}
        self._changed: list[SavedTensor] = []

    def watch(self, arguments: Iterable[TensorArgument]) -> None:
        for new in arguments:
            if new not in self.watched:
                self.watched[new] = SavedTensor(new.name, new.dtype, new.bits, _copy(new.bits))

    def watching_torch(self) -> TorchDispatchMode:
        """Inside this, an argument is watched from the moment that torch is about to write to it."""
        return _BeforeWrites(lambda to: self.watch(each for each in self.arguments if each.overlaps(to)))

    def undo_known_changes(self) -> None:
        """Does not wait for the GPU."""
        # A later copy may hold a change to memory that it shares with an earlier one.
        for tensor in reversed(self.watched.values()):
            if tensor in self._changed:
                tensor.restore()

    def restore(self) -> None:
        self._changed += [t for t in self.watched.values() if t not in self._changed and t.has_changed()]
        self.undo_known_changes()


class _BeforeWrites(TorchDispatchMode):
    def __init__(self, tell: Callable[[range], None]) -> None:
        super().__init__()
        self._tell = tell

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        parameters = func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False), **kwargs or {})
        for parameter in parameters:
            if parameter.alias_info and parameter.alias_info.is_write:
                for _, value in leaves("", given.get(parameter.name)):
                    if isinstance(value, torch.Tensor):
                        self._tell(span(value))
        return func(*args, **kwargs or {})


def _copy(bits: torch.Tensor) -> torch.Tensor:
    return where_it_fits(lambda t: t.clone(memory_format=torch.contiguous_format).view(-1), bits)
