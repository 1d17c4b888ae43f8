"""What tells calls apart where there is no `key`: all that can change a result, but tensors' contents."""

import enum
import inspect
import json
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

_PLAIN = (int, float, str, bytes, torch.dtype, type(None))
_ALIGNMENT = 16  # Triton compiles another kernel for a pointer that is not a multiple of this
_DEEPEST = 4  # an object may hold itself, or a whole model


def call_signature(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    return (*(_describe(value, _DEEPEST) for value in args), *_named(kwargs, _DEEPEST))


def signature_text(signature: tuple[Any, ...]) -> str:
    return json.dumps(signature, default=str, separators=(",", ":"))


def _named(values: Mapping[Any, Any], depth: int) -> tuple[Any, ...]:
    return tuple((str(name), _describe(values[name], depth)) for name in sorted(values, key=str))


def _describe(value: Any, depth: int) -> Any:
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided:
            return value.dtype, *value.shape, value.layout
        if torch.compiler.is_dynamo_compiling():  # it sees no address, and resolves lazy views itself
            return value.dtype, *value.shape, value.stride(), 0, False, False
        offset = value.storage_offset() * value.itemsize % _ALIGNMENT
        return value.dtype, *value.shape, value.stride(), offset, value.is_conj(), value.is_neg()
    if isinstance(value, enum.Enum):
        return type(value).__name__, value.name
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple):
        return tuple(_describe(item, depth) for item in value)
    if isinstance(value, Mapping):
        return _named(value, depth)
    if isinstance(value, set | frozenset):
        return tuple(sorted((_describe(item, depth) for item in value), key=repr))
    if isinstance(value, numbers.Number | slice | range):
        return str(value)
    if isinstance(value, torch.device):
        return value.type
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__qualname__
    return type(value).__name__, *(_named(_attributes(value), depth - 1) if depth else ())


def _attributes(value: Any) -> dict[str, Any]:
    slots = (name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ()))
    found = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return found | getattr(value, "__dict__", {})
