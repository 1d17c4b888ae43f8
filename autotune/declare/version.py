"""A kernel's version: a hash of the code that decides its result.

Triton's own `cache_key` cannot serve: it changes with a comment or a shifted line.
"""

import ast
import copy
import enum
import functools
import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import triton.language as tl
from triton.runtime.jit import JITCallable, KernelInterface

from tiletune.autotune.declare.setters import assignments, setters
from tiletune.autotune.declare.source import canonical, class_definition, definition, scope_of
from tiletune.autotune.values.mappings import digest

_PLAIN = (int, float, str, bytes, type(None), enum.Enum, torch.dtype, tl.dtype)
_ENVIRONMENT = {"torch", "triton", "numpy", *sys.stdlib_module_names}
_MISSING = object()
# A function that Triton has renamed keeps its first name, so that an upgrade changes no kernel's version.
_FIRST_NAMES = {"triton.experimental.gluon.language._core.barrier": "thread_barrier"}


def code_version(launch: Any, *others: Any) -> str:
    """Hashes `launch`, `others`, and every function and constant of their author's that they reach.

    The decorators of `launch` are left out: they hold the search space, which decides no result.
    """
    root = inspect.unwrap(launch) if inspect.isfunction(launch) else launch
    while not inspect.isfunction(root) and hasattr(root, "fn"):
        root = root.fn
    reach = _Reach(root)
    heads = [reach.describe(value) for value in (launch, *others)]
    return digest(*heads, *sorted(reach.texts))


class _Reach:
    def __init__(self, root: Any) -> None:
        self.root = root
        self.package = root.__module__.partition(".")[0]
        self.seen: dict[int, Any] = {}
        self.texts: set[str] = set()
        self._set: set[tuple[str, int]] = set()
        self._open: set[int] = set()

    def describe(self, value: Any, jitted: bool = False) -> str:
        """A text for a value. The code behind it is added to `texts`."""
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) in self._open and not _is_code(value):  # it holds itself
            return "..."
        self._open.add(id(value))
        try:
            return self._describe(value, jitted)
        finally:
            self._open.discard(id(value))

    def _describe(self, value: Any, jitted: bool) -> str:
        if isinstance(value, tl.constexpr):
            return self.describe(value.value)
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.describe, value))})"
        if isinstance(value, set | frozenset | Mapping):
            return str(sorted(map(self.describe, value.items() if isinstance(value, Mapping) else value)))
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        if inspect.ismethod(value):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, KernelInterface | JITCallable):
            return self.describe(value.fn, jitted=True)
        if inspect.isfunction(value) or inspect.isclass(value):
            if id(value) not in self.seen and self._is_authors(value.__module__, jitted):
                self.seen[id(value)] = value
                self._add_class(value) if inspect.isclass(value) else self._add_function(value)
            own = _FIRST_NAMES.get(f"{value.__module__}.{value.__name__}", value.__name__)
            return own + (self.describe(value.__wrapped__) if hasattr(value, "__wrapped__") else "")
        state = getattr(value, "__dict__", {})
        if "__wrapped__" in state:
            return self.describe(state["__wrapped__"])
        if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
            return name  # torch.relu, Tensor.relu, torch.ops.aten.relu, numpy.exp
        if isinstance(value, torch.nn.Module):
            state = {**state, "children": list(value.children())}
        elif not isinstance(value, SimpleNamespace) and not self._is_authors(type(value).__module__):
            state = {}
        settings = {name: item for name, item in state.items() if not name.startswith("_")}
        return self.describe(type(value)) + (self.describe(settings) if settings else "")

    def _is_authors(self, module: str | None, jitted: bool = False) -> bool:
        top = (module or "").partition(".")[0]
        if (top in _ENVIRONMENT and top != self.package) or (module or "").startswith("tiletune.autotune"):
            return False
        file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
        return jitted or top in (self.package, "tiletune") or "-packages" not in file

    def _add_function(self, function: Any) -> None:
        node, scope = definition(function), scope_of(function)
        if node is None:
            code = function.__code__
            constants = tuple(c for c in code.co_consts if isinstance(c, _PLAIN))
            self.texts.add(code.co_code.hex() + self.describe((constants, code.co_names)))
            return
        if function is self.root and isinstance(node, ast.FunctionDef):
            node = copy.copy(node)
            node.decorator_list = []
        defaults = self.describe((function.__defaults__, function.__kwdefaults__))
        self.texts.add(defaults + self._tree(node, scope))

    def _add_class(self, cls: type) -> None:
        if node := class_definition(cls):
            self.texts.add(self._tree(node, vars(sys.modules[cls.__module__])))

    def _tree(self, node: ast.AST, scope: Mapping[str, Any]) -> str:
        reached = {
            f"{name}={self._named(name, value, home)}" for name, value, home in self._uses(node, scope)
        }
        return canonical(node) + str(sorted(reached))

    def _named(self, name: str, value: Any, home: Mapping[str, Any]) -> str:
        """A global that can change as the program runs, such as a cache, counts by the lines that set it."""
        if isinstance(value, (*_PLAIN, tl.constexpr, tuple, frozenset)):
            return self.describe(value)
        if _is_code(value):
            # The line that makes another tunable holds its search space.
            assigned = not hasattr(value, "schema") and self._add_setters(name, value, home)
            # An alias of a library's function counts by its line, whatever each release calls the function.
            alias = assigned and inspect.isfunction(value) and not self._is_authors(value.__module__)
            return name if alias else self.describe(value)
        if self._add_setters(name, value, home):
            return name
        # It may have been imported from the module that sets it.
        for module in list(sys.modules.values()):
            origin = getattr(module, "__dict__", {})
            ours = origin.get(name) is value and self._is_authors(module.__name__)
            if ours and self._add_setters(name, value, origin):
                return repr(name)
        return self.describe(value)

    def _add_setters(self, name: str, value: Any, home: Mapping[str, Any]) -> bool:
        if home.get(name) is not value:
            return False
        lines = assignments(name, home) if _is_code(value) else setters(name, home)
        if lines and (name, id(value)) not in self._set:
            self._set.add((name, id(value)))
            self.texts.update([self._tree(line, home) for line in lines])
        return bool(lines)

    def _uses(self, node: ast.AST, scope: Mapping[str, Any]) -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
        local = _bound(node) if isinstance(node, ast.FunctionDef | ast.Lambda) else set()
        scope = {**{k: v for k, v in scope.items() if k not in local}, **self._imports(node, scope)}
        for part in ast.walk(node):
            value, home = _resolve(part, scope)
            if value is not _MISSING and not isinstance(value, ModuleType):
                runtime_fact = getattr(part, "id", "") == "INTERPRETING"
                if not runtime_fact and (
                    home is scope or self._is_authors(home["__name__"], callable(value))
                ):
                    yield getattr(part, "id", getattr(part, "attr", "")), value, home

    def _imports(self, node: ast.AST, scope: Mapping[str, Any]) -> dict[str, Any]:
        """What a function imports in its own body."""
        names: dict[str, Any] = {}
        for part in ast.walk(node):
            try:
                if isinstance(part, ast.ImportFrom):
                    place = "." * part.level + (part.module or "")
                    module = importlib.import_module(place, scope.get("__package__"))
                    names |= {a.asname or a.name: getattr(module, a.name, None) for a in part.names}
                elif isinstance(part, ast.Import):
                    for alias in part.names:
                        module, top = importlib.import_module(alias.name), alias.name.partition(".")[0]
                        names[alias.asname or top] = module if alias.asname else sys.modules[top]
            except ImportError:
                continue
        return names


def _is_code(value: Any) -> bool:
    """Whether the source of a function or class stands for it."""
    kinds = (type, functools.partial, KernelInterface, JITCallable)
    return (
        isinstance(value, kinds)
        or inspect.isroutine(value)
        or "__wrapped__" in getattr(value, "__dict__", {})
    )


def _resolve(node: ast.AST, scope: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
    """The value of `name` or `module.name`, and the namespace that holds it."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and not node.id.startswith("__"):
        return scope.get(node.id, _MISSING), scope
    if isinstance(node, ast.Attribute) and isinstance(owner := _resolve(node.value, scope)[0], ModuleType):
        return vars(owner).get(node.attr, _MISSING), vars(owner)
    return _MISSING, scope


def _bound(node: ast.AST) -> set[str]:
    parts = list(ast.walk(node))
    stored = {n.id for n in parts if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return stored | {n.arg for n in parts if isinstance(n, ast.arg)}
