"""A schema, worked out from the arguments of `tunable`."""

import ast
import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tiletune.autotune.declare.source import definition, scope_of
from tiletune.autotune.values.dtypes import dtype_name
from tiletune.autotune.values.errors import InputError, unknown
from tiletune.autotune.values.fields import Field, Kind, kind_of
from tiletune.autotune.values.schema import Schema, Where

RESERVED = ("kernel", "name", "device")
_ANNOTATED: dict[str, Kind] = {
    "int": "int",
    "float": "float",
    "bool": "bool",
    "str": "str",
    "dtype": "dtype",
    "tuple": "ints",
    "list": "ints",
}


def infer_schema(
    launch: Callable[..., Any],
    name: str | None,
    space: Mapping[str, Iterable[Any]],
    inputs: Callable[..., Any],
    where: Where | None,
    nearest: Sequence[str] | None,
) -> Schema:
    name = name or launch.__name__
    fields = tuple(map(_field, list(inspect.signature(inputs).parameters.values())[1:]))
    nearest = nearest or ()
    for field_name in set(nearest) - {f.name for f in fields}:
        raise unknown(f"field in nearest= of {name}:", field_name, (f.name for f in fields))
    knobs = {knob: _values(name, knob, values) for knob, values in space.items()}
    expression = _expression(where) if where else "True"
    return Schema(name, fields, knobs, tuple(nearest), _target(launch), expression, where)


def _values(kernel: str, knob: str, given: Any) -> tuple[Any, ...]:
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else ()
    values = [tuple(value) if isinstance(value, list) else value for value in listed]
    if not values or not all(value is None or kind_of(value) != "any" for value in values):
        raise InputError(f"{kernel}: knob {knob} needs a list of one or more numbers, booleans or strings")
    return tuple(dict.fromkeys(values))


def _field(parameter: inspect.Parameter) -> Field:
    name, default = parameter.name, parameter.default
    if name in RESERVED:
        raise InputError(f"a shape field cannot be called {name!r}: {', '.join(RESERVED)} are reserved")
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise InputError(f"`inputs` must name each shape field; it cannot take *{name}")
    required = default is parameter.empty
    default = None if required else default
    note = parameter.annotation
    note_name = note if isinstance(note, str) else getattr(note, "__name__", "")
    kind = _ANNOTATED.get(note_name.split("[")[0].removeprefix("torch."), kind_of(default))
    if isinstance(default, torch.dtype) or (kind == "any" and name.endswith("dtype")):
        kind, default = "dtype", default and dtype_name(default)
    signed = isinstance(default, int) and default < 0
    default = tuple(default) if isinstance(default, list) else default
    return Field(name, kind, default, required, minimum=None if signed else 0)


def _target(launch: Callable[..., Any]) -> str:
    """A module inside a package is found by name; a lone file by its path."""
    module = inspect.getmodule(launch)
    spec, file = getattr(module, "__spec__", None), launch.__globals__.get("__file__")
    place = spec.name if spec and spec.parent else str(Path(file).resolve()) if file else launch.__module__
    return f"{place}:{launch.__name__}"


def _expression(where: Where) -> str | None:
    """`where` as one expression over `config` and `shape`, so that a service can judge without the file."""
    node = definition(where) if inspect.isfunction(where) else None
    if node is None or len(node.args.args) != 2:
        return None
    body = node.body
    if isinstance(body, list):
        statements = body[1:] if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) else body
        if len(statements) != 1 or not isinstance(statements[0], ast.Return) or not statements[0].value:
            return None
        body = statements[0].value
    body = copy.deepcopy(body)
    renamed = dict(zip((arg.arg for arg in node.args.args), ("config", "shape"), strict=True))
    scope = scope_of(where)
    for name in (n for n in ast.walk(body) if isinstance(n, ast.Name)):
        if name.id in renamed:
            name.id = renamed[name.id]
        elif isinstance(scope.get(name.id), int | float | str):
            name.id = f"({scope[name.id]!r})"
        elif name.id in scope:
            return None
    return ast.unparse(body)
