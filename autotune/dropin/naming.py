"""The names that a Triton kernel, its key and its configurations are stored under."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import triton.language as tl

from tiletune.autotune.values.dtypes import dtype_name
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import MAX_TEXT, Field
from tiletune.autotune.values.mappings import Config, Shape, digest
from tiletune.autotune.values.schema import Schema

DTYPES_FIELD = "dtypes"
# These mean something else in a suite's row, or in a query to the service.
_RESERVED = ("kernel", "name", "device", "triton", DTYPES_FIELD)


def kernel_name(function: Any) -> str:
    """`module.function`. A script goes by its file's name, so that it is the same when imported."""
    module = function.__module__ or "__main__"
    if module in ("__main__", "__mp_main__"):
        spec = getattr(sys.modules.get(module), "__spec__", None)
        module = spec.name if spec else Path(function.__code__.co_filename).stem
    return f"{module}.{function.__qualname__.replace('<locals>.', '')}"


def name_configs(configs: Sequence[Any]) -> dict[Config, Any]:
    """Configurations that differ only in their hooks are told apart by a `variant`."""
    named: dict[Config, Any] = {}
    for theirs in configs:
        ours = Config((knob, _plain(value)) for knob, value in theirs.all_kwargs().items())
        while ours in named and named[ours] != theirs:
            ours = ours.replace({"variant": ours.get("variant", 0) + 1})
        named[ours] = theirs
    return named


def shape_of(tuner: Any, named: Mapping[str, Any]) -> Shape:
    """Triton's key: the values of the arguments in `key`, and the dtypes of all tensors."""
    keyed = [name for name in _keys(tuner) if named.get(name) is not None]
    shape = {_field(name).name: _parsed(_field(name), _plain(named[name])) for name in keyed}
    dtypes = [_dtype(named[name].dtype) for name in tuner.arg_names if hasattr(named.get(name), "dtype")]
    return Shape(shape | {DTYPES_FIELD: _text(",".join(dtypes) or "none")})


def schema_of(tuner: Any, configs: Sequence[Config], usual_dtypes: str) -> Schema:
    """No field allows a nearest match: only the kernel's own pruning knows what is legal for another key."""
    fields = (*map(_field, _keys(tuner)), Field(DTYPES_FIELD, "str", usual_dtypes))
    knobs = dict.fromkeys(knob for config in configs for knob in config)
    space = {knob: tuple(dict.fromkeys(c[knob] for c in configs if knob in c)) for knob in knobs}
    return Schema(kernel_name(tuner.base_fn), fields, space, nearest=())


def _keys(tuner: Any) -> list[str]:
    return [name for name in dict.fromkeys(tuner.keys) if isinstance(name, str) and name in tuner.arg_names]


def _field(name: str) -> Field:
    return Field(f"{name}_" if name in _RESERVED else name, "any", required=False, minimum=None)


def _parsed(field: Field, value: Any) -> Any:
    """The value as it reads when typed on the command line."""
    try:
        return field.parse(value)
    except InputError:
        return _text(repr(value))


def _plain(value: Any) -> Any:
    """A value that JSON can hold, and that is the same in the next process."""
    if isinstance(value, tl.constexpr):
        return _plain(value.value)
    if type(value) in (type(None), bool, int, str) or (type(value) is float and abs(value) < float("inf")):
        return value
    if isinstance(value, tuple | list):
        items = tuple(map(_plain, value))
        return _text(repr(items)) if any(isinstance(item, tuple) for item in items) else items
    if isinstance(getattr(value, "base", None), torch.Tensor):
        return _plain(value.base)
    if isinstance(value, torch.Tensor):
        return f"{_dtype(value.dtype)}{list(value.shape)}"
    if isinstance(value, torch.dtype | tl.dtype):
        return _dtype(value)
    if hasattr(value, "item"):
        return _plain(value.item())
    has_address = " at 0x" in repr(value)
    return _text(getattr(value, "__name__", type(value).__name__ if has_address else repr(value)))


def _dtype(dtype: Any) -> str:
    try:
        return dtype_name(dtype)
    except InputError:
        return str(dtype).removeprefix("torch.")


def _text(text: str) -> str:
    return text if len(text) <= MAX_TEXT and text.isprintable() else digest(text)
