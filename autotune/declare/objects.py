"""Looking into live objects without running their code, and telling the author's from a library's."""

import argparse
import ast
import collections
import configparser
import contextlib
import dataclasses
import decimal
import enum
import fractions
import functools
import importlib
import inspect
import re
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy
import torch
import triton
import triton.language as tl

from tiletune.autotune.declare.source import MISSING, Namespace, Scope, scope_of

ARRAYS = (torch.Tensor, numpy.ndarray)
# Triton exports no name for the class of a constexpr function.
KERNELS: tuple[Any, ...] = (triton.KernelInterface, type(triton.constexpr_function(scope_of)))
MAPPINGS: tuple[Any, ...] = (
    *(dict, types.MappingProxyType, collections.UserDict),
    *(configparser.RawConfigParser, configparser.SectionProxy),
)
SEQUENCES = (tuple, list, collections.deque, bytearray)
SETS = (set, frozenset)
_PLAIN = (
    *(int, float, complex, str, bytes, type(None), range, slice, re.Pattern),
    *(fractions.Fraction, decimal.Decimal, numpy.generic, numpy.dtype, torch.dtype, tl.dtype),
)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, torch.nn.Module)
_ENVIRONMENT = {"torch", "triton", "numpy", *sys.stdlib_module_names} - {"__main__"}
_MODULE_INTERNALS = {name for name in vars(torch.nn.Module()) if name.startswith("_")}
_WRAPPER_DEPTH = 3


def is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN) and not isinstance(value, enum.Enum)


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class Author:
    """Whoever wrote a kernel: its package, tiletune's kernels, and all code that is not installed."""

    def __init__(self, module: str) -> None:
        self._package = module.partition(".")[0]

    def builds_on(self, module: str | None) -> bool:
        """Whether it belongs to Python, numpy, torch, Triton or the tuner."""
        top = (module or "").partition(".")[0]
        return (top in _ENVIRONMENT and top != self._package) or f"{module}.".startswith("tiletune.autotune.")

    def wrote(self, module: str | None) -> bool:
        file = getattr(sys.modules.get(module or ""), "__dict__", {}).get("__file__") or ""
        ours = (module or "").partition(".")[0] in (self._package, "tiletune")
        return not self.builds_on(module) and (ours or "-packages" not in file)

    def wrote_function(self, value: Any, jitted: bool = False) -> bool:
        """Any package's Triton kernels count. A wrapper copies `__module__`, so go by its globals."""
        if not inspect.isfunction(value):
            return False
        module = value.__globals__.get("__name__")
        return not self.builds_on(module) if jitted else self.wrote(module)

    def classes(self, cls: type) -> list[type]:
        return [base for base in cls.__mro__ if self.wrote(base.__module__)]

    def attributes(self, value: Any) -> Namespace | None:
        """What an object holds, or None where that is a library's own affair."""
        cls, state = type(value), dict(_state(value))
        if not (self.classes(cls) or isinstance(value, _RECORDS)):
            if self.builds_on(cls.__module__) or not dataclasses.is_dataclass(cls):
                return None
            state = {f.name: state[f.name] for f in dataclasses.fields(cls) if f.name in state}
        for base in self.classes(cls):
            for name, member in vars(base).items():
                if isinstance(member, functools.cached_property):
                    state.pop(name, None)
                elif isinstance(member, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):  # a slot that is still empty
                        state[name] = member.__get__(value)
        if isinstance(value, torch.nn.Module):
            state |= value._modules | value._buffers | value._parameters
            return {name: item for name, item in state.items() if name not in _MODULE_INTERNALS}
        return {name: item for name, item in state.items() if not is_dunder(name)}

    def attribute(self, owner: Any, name: str) -> Any:
        """`owner.name` as it is stored, so a property or a method stays unbound. MISSING where it is not."""
        if isinstance(owner, types.ModuleType):
            if not self.wrote(owner.__name__):
                return MISSING if self.builds_on(owner.__name__) else vars(owner).get(name, MISSING)
            try:
                return getattr(owner, name)  # it may be imported on first use
            except (AttributeError, ImportError):
                return MISSING
        if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
            return getattr(owner, name)
        cls = owner if inspect.isclass(owner) else type(owner)
        state = {} if inspect.isclass(owner) else self.attributes(owner)
        if state is None:
            is_open = self.wrote_function(owner) or not self.builds_on(cls.__module__)
            state = _state(owner) if is_open else {}
        namespaces = (state, *map(vars, self.classes(cls)))
        return next((namespace[name] for namespace in namespaces if name in namespace), MISSING)

    def definitions(self, module: types.ModuleType) -> Namespace:
        """The functions, classes and constants of a module that is used as a whole."""
        return {
            name: value
            for name, value in vars(module).items()
            if (name.isupper() and is_plain(value)) or getattr(value, "__module__", None) == module.__name__
        }

    def wrapped(self, value: Any) -> list[Any]:
        """The callables inside a library's wrapper, and nothing for any other value."""
        if isinstance(value, KERNELS):
            return [value.fn]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [part for part in (value.fget, value.fset) if part]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, torch.library.CustomOpDef):
            backward = filter(None, (value._setup_context_fn, value._backward_fn))
            return self._enclosed([value._init_fn, *value._backend_fns.values(), *backward])
        if inspect.isclass(value) or self.wrote_function(value) or self.classes(type(value)):
            return []
        state = _state(value)
        if "__wrapped__" not in state:
            return self._enclosed([value]) if inspect.isfunction(value) else []
        registry = state.get("registry")  # of functools.singledispatch
        return list(registry.values()) if isinstance(registry, MAPPINGS) else [state["__wrapped__"]]

    def _enclosed(self, values: Iterable[Any], depth: int = _WRAPPER_DEPTH) -> list[Any]:
        found = []
        for value in values:
            if self.wrote_function(value):
                found.append(value)
            elif inspect.isfunction(value) and depth:
                scope = Scope.of(value)
                found += self._enclosed(map(scope.get, scope.cells), depth - 1)
        return list(dict.fromkeys(found))

    def imported(
        self, statements: Iterable[ast.Import | ast.ImportFrom], home: Namespace
    ) -> dict[str, "Imported"]:
        """What a function imports in its own body."""
        names = {}
        for statement in statements:
            for alias in statement.names:
                name = alias.asname or alias.name.partition(".")[0]
                names[name] = Imported({}, name)
                with contextlib.suppress(Exception):  # the function may never take that branch
                    names[name] = self._import(statement, alias, home.get("__package__"))
        return names

    def _import(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias, package: Any) -> "Imported":
        is_from = isinstance(statement, ast.ImportFrom)
        place = "." * statement.level + (statement.module or "") if is_from else alias.name  # type: ignore[union-attr]
        if self.builds_on(place) and place not in ("torch", "os"):  # some take seconds, and the line says all
            return Imported({}, alias.name)
        module = importlib.import_module(place, package)
        if not is_from:
            return Imported({place: module if alias.asname else sys.modules[place.partition(".")[0]]}, place)
        if not hasattr(module, alias.name):
            importlib.import_module(f"{module.__name__}.{alias.name}")
        is_lazy = alias.name not in vars(module)
        return Imported({alias.name: getattr(module, alias.name)} if is_lazy else vars(module), alias.name)


class Imported(NamedTuple):
    home: Namespace
    name: str


def _state(value: Any) -> Namespace:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def item(owner: Any, key: Any) -> Any:
    """`owner[key]` where Python's own containers answer it, and otherwise MISSING."""
    getter = getattr(type(owner), "__getitem__", None)
    if getter is dict.__getitem__:
        return dict.get(owner, key, MISSING)
    in_range = isinstance(owner, tuple | list) and isinstance(key, int) and key < len(owner)
    return owner[key] if in_range and getter in (tuple.__getitem__, list.__getitem__) else MISSING
