"""A call's tensors as they were before any launch, so that changes can be seen and undone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, eq=False)
class Watched:
    """An argument's memory as integers, among which a NaN equals itself. `before` is a flat copy."""

    name: str
    dtype: torch.dtype
    bits: torch.Tensor
    before: torch.Tensor

    def now(self) -> torch.Tensor:
        return self.bits.to(self.before.device).reshape(-1)

    def copy(self) -> torch.Tensor:
        return _copy(self.bits)

    def has_changed(self) -> bool:
        return not torch.equal(self.bits.to(self.before.device), self.before.view(self.bits.shape))

    def restore(self) -> None:
        self.bits.copy_(self.before.view(self.bits.shape))


class Snapshot:
    def __init__(self, named: Mapping[str, Any]) -> None:
        self.tensors: list[Watched] = []
        self.outputs: list[Watched] = []
        for name, value in named.items():
            for label, tensor in _tensors(name, value):
                bits = _bits(tensor)
                self.tensors.append(Watched(label, tensor.dtype, bits, _copy(bits)))

    def find_outputs(self) -> None:
        """Adds the tensors that the last launch changed to those that earlier ones did."""
        self.outputs += [
            tensor for tensor in self.tensors if tensor not in self.outputs and tensor.has_changed()
        ]

    def restore_outputs(self) -> None:
        for tensor in self.outputs:
            tensor.restore()

    def restore(self) -> None:
        self.find_outputs()
        self.restore_outputs()


def _tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Tuples hold tensors; so do tensor descriptors and `triton.reinterpret`, as their `base`."""
    if isinstance(value, torch.Tensor):
        if value.numel():
            yield name, value
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _tensors(f"{name}[{index}]", item)
    elif getattr(value, "base", None) is not None:
        yield from _tensors(name, value.base)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """A new tensor on the same memory, so that writes are hidden from autograd, as a kernel's are."""
    sizes = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    bits = torch.empty(0, dtype=_BITS[tensor.element_size()], device=tensor.device)
    return bits.set_(tensor.untyped_storage(), tensor.storage_offset(), sizes, tensor.stride())


def _copy(bits: torch.Tensor) -> torch.Tensor:
    try:
        return bits.clone(memory_format=torch.contiguous_format).view(-1)
    except torch.OutOfMemoryError:
        return bits.cpu().reshape(-1)
