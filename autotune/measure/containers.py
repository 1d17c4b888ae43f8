"""The leaves of a value, through tuples, lists, mappings and the attributes of any object."""

import collections
import contextlib
import copy
import enum
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from triton import KernelInterface

_CLOSED = (torch.Tensor, type, types.ModuleType, types.FunctionType, enum.Enum, KernelInterface)
_MOST_DEPTH = 32


def leaves(value: Any) -> list[tuple[str, Any]]:
    """Each with its path, such as `.scales[0]`."""
    found = []

    def note(path: str, leaf: Any) -> Any:
        found.append((path, leaf))
        return leaf

    replaced(value, note)
    return found


def replaced(value: Any, swap: Callable[[str, Any], Any]) -> Any:
    """`value` with `swap(path, leaf)` for each leaf. Only what holds a changed leaf is copied."""
    swapped: list[Any] = []
    copies: dict[int, Any] = {}

    def visit(node: Any, path: str, depth: int) -> Any:
        if id(node) in met:
            return copies.get(id(node), node)
        items, attributes = _items(node), _attributes(node)
        if (items is None and not attributes) or depth > _MOST_DEPTH:
            if (number := next(numbers)) == len(swapped):
                swapped.append(swap(path, node))
            return swapped[number]
        items, is_tuple = items or {}, isinstance(node, tuple)
        if not is_tuple:  # Python shares equal tuples as it pleases
            met.add(id(node))
        new_items = {key: visit(part, f"{path}[{key!r}]", depth + 1) for key, part in items.items()}
        new_attributes = {key: visit(part, f"{path}.{key}", depth + 1) for key, part in attributes.items()}
        pairs = ((items, new_items), (attributes, new_attributes))
        if all(new[key] is old[key] for old, new in pairs for key in old):
            return node
        if is_tuple:
            return getattr(node, "_make", type(node))(list(new_items.values()))
        if isinstance(node, types.MappingProxyType):
            return copies.setdefault(id(node), types.MappingProxyType(new_items))
        if id(node) not in copies:
            copies[id(node)] = copy.copy(node)
        return _filled(copies[id(node)], new_items, new_attributes)

    # A part may point back at its holder, whose copy is known only in the next pass.
    while True:
        met: set[int] = set()
        numbers, known = itertools.count(), len(copies)
        result = visit(value, "", 0)
        if len(copies) == known:
            return result


def _items(node: Any) -> dict[Any, Any] | None:
    if isinstance(node, dict | types.MappingProxyType):
        return dict(node)
    return dict(enumerate(node)) if isinstance(node, tuple | list | collections.deque) else None


def _attributes(node: Any) -> dict[str, Any]:
    if isinstance(node, _CLOSED):
        return {}
    found = dict(getattr(node, "__dict__", {}))
    for cls in (cls for cls in type(node).__mro__ if "__slots__" in vars(cls)):
        for name, member in vars(cls).items():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # a slot that is still empty
                    found[name] = member.__get__(node)
    return found


def _filled(holder: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    for name, part in attributes.items():
        object.__setattr__(holder, name, part)  # it may be frozen
    for key, part in items.items():
        holder[key] = part
    return holder
