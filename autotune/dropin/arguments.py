"""The tensors among a call's arguments, and those that its tables of addresses point to."""

import gc
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_REINTERPRETED = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5": torch.float8_e5m2,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
# Where a 64-bit process keeps tensors, on the host or a GPU. Sizes and strides lie below.
_ADDRESSES = range(1 << 32, 1 << 57)
_LONGEST_TABLE = 1 << 20


@dataclass(frozen=True, eq=False)
class TensorArgument:
    """A tensor's memory as integers, among which a NaN equals itself.

    `bits` is a tensor of its own, so that writes to it are hidden from autograd, as a kernel's are.
    """

    name: str
    dtype: torch.dtype
    bits: torch.Tensor

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor, seen_as: Any = None) -> Self:
        """`seen_as` is the dtype that `triton.reinterpret` gave it."""
        sizes = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        dtype, offset, strides = tensor.dtype, tensor.storage_offset(), list(tensor.stride())
        if dtype.is_complex:
            dtype, offset = dtype.to_real(), 2 * offset
            sizes, strides = [*sizes, 2], [*(2 * stride for stride in strides), 1]
        bits = torch.empty(0, dtype=_BITS[dtype.itemsize], device=tensor.device)
        bits.set_(tensor.untyped_storage(), offset, sizes, strides)
        if seen_as is not None:
            dtype = _REINTERPRETED.get(str(seen_as), bits.dtype)
        return cls(name, dtype if dtype.itemsize == bits.itemsize else bits.dtype, bits)

    @property
    def span(self) -> range:
        return span(self.bits)

    def overlaps(self, addresses: range) -> bool:
        ours = self.span
        return ours.start < addresses.stop and addresses.start < ours.stop


def span(tensor: torch.Tensor) -> range:
    """The addresses from its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * bool(tensor.numel()))


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The value, or the items of a tuple under names such as `pair[0]`."""
    if isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from leaves(f"{name}[{index}]", item)
    else:
        yield name, value


def tensors_among(named: Mapping[str, Any]) -> list[TensorArgument]:
    """Tensor descriptors and `triton.reinterpret` hold theirs as `base`."""
    found = []
    for label, value in (leaf for name, given in named.items() for leaf in leaves(name, given)):
        seen_as = None
        while not isinstance(value, torch.Tensor) and getattr(value, "base", None) is not None:
            seen_as, value = getattr(value, "dtype", None), value.base
        if isinstance(value, torch.Tensor) and value.numel():
            found.append(TensorArgument.of(label, value, seen_as))
    return found


@dataclass(frozen=True)
class Pointees:
    """`missing` counts the addresses in the tables that lie in no tensor that Python holds."""

    tensors: list[TensorArgument]
    missing: int


def pointees(named: Mapping[str, Any], tables: Collection[TensorArgument]) -> Pointees:
    """The tensors whose addresses are in `tables`, in integer arguments, or in tables that those point to."""
    listed = {address: name for table in tables for address, name in _addresses_in(table).items()}
    scalars = (leaf for name, value in named.items() for leaf in leaves(name, value))
    wanted = listed | {value: name for name, value in scalars if type(value) is int and value in _ADDRESSES}
    live = _live_tensors() if wanted else []
    found: list[TensorArgument] = []
    while wanted:
        addresses, names, wanted = sorted(wanted), wanted, {}
        for extent, tensor in live:
            first = bisect_left(addresses, extent.start)
            inside = addresses[first : bisect_left(addresses, extent.stop)]
            if new := [address for address in inside if not any(address in each.span for each in found)]:
                found.append(TensorArgument.of(f"the tensor behind {names[new[0]]}", tensor))
                wanted |= _addresses_in(found[-1])
    extents = [each.span for each in found]
    return Pointees(found, sum(not any(address in extent for extent in extents) for address in listed))


def _addresses_in(table: TensorArgument) -> dict[int, str]:
    if table.dtype not in (torch.int64, torch.uint64) or table.bits.numel() > _LONGEST_TABLE:
        return {}
    values = enumerate(table.bits.reshape(-1).tolist())
    return {value: f"{table.name}[{index}]" for index, value in values if value in _ADDRESSES}


def _live_tensors() -> list[tuple[range, torch.Tensor]]:
    """Longest first, so that a tensor goes before its views."""
    live = []
    for each in gc.get_objects():
        # Not isinstance, which asks each object for its class, and so wakes lazy proxies.
        if issubclass(type(each), torch.Tensor) and torch._C._has_storage(each) and not each.is_nested:
            try:
                live.append((span(each), each))
            except RuntimeError:  # a tensor that is being traced has no address
                continue
    return sorted(live, key=lambda pair: (len(pair[0]), pair[1].numel()), reverse=True)
