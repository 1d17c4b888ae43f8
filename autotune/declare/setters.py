"""The statements of a module that give one of its globals its content."""

import ast
import collections
import functools
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator

from tiletune.autotune.declare.outline import first_name, last_name
from tiletune.autotune.declare.source import MISSING, Namespace, module_tree

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Calls whose result differs from one process to the next.
_CHANCE = re.compile(
    r"rand\w*|default_rng|(new_)?empty\w*|(\w+_)?(normal|uniform)_?|bernoulli_?|multinomial"
    r"|(time|perf_counter|monotonic)(_ns)?|now|getpid|gethostname|uuid\d|mk[ds]temp|get_rank|current_device"
)
# Names that ask about the libraries, whose releases are stored with each trial.
_RELEASE = {"__version__", "version_info", "INTERPRETING", "interpret"}


class Module:
    """The statements that run as a module is imported."""

    def __init__(self, tree: ast.Module) -> None:
        self.body = [node for node in tree.body if not _is_main(node)]
        self._functions = {node.name: node for node in self.body if isinstance(node, ast.FunctionDef)}
        self._writers: dict[str | None, list[ast.stmt]] = collections.defaultdict(list)
        self._imports: dict[str, list[tuple[ast.Import | ast.ImportFrom, ast.alias]]] = {}
        for statement in self.body:
            parts = list(_run_at_once(statement))
            for name in () if isinstance(statement, _DEFINITIONS) else _written(parts):
                self._writers[name].append(statement)
            for part in parts:
                for alias in part.names if isinstance(part, ast.Import | ast.ImportFrom) else ():
                    self._imports.setdefault(alias.asname or alias.name, []).append((part, alias))  # type: ignore[arg-type]

    def assignments(self, name: str) -> list[ast.stmt]:
        """Those that hold `name = …`, `name[…] = …`, `name.field = …` or a bare `name.method(…)`."""
        return self._writers.get(name, [])

    def setters(self, name: str) -> list[ast.stmt]:
        """Also its definition, and what calls a function that fills it or is decorated by one."""
        fillers = {name} | {caller for caller, written in self._written_by_call.items() if name in written}

        def sets(node: ast.stmt) -> bool:
            if isinstance(node, _DEFINITIONS):
                return node.name == name or not fillers.isdisjoint(map(first_name, node.decorator_list))
            return node in self.assignments(name) or not (fillers - {name}).isdisjoint(_called([node]))

        return list(filter(sets, self.body))

    @functools.cached_property
    def _written_by_call(self) -> dict[str, set[str | None]]:
        called = self._functions.keys() & _called(self.body)
        return {name: _written(ast.walk(self._functions[name])) for name in called}  # type: ignore[index]

    def imported_as(self, name: str) -> str | None:
        """The dotted name in the one import that binds `name`, unless that depends on something."""
        found = self._imports.get(name, [])
        if len(found) != 1 or found[0][0] not in self.body or self.assignments(name):
            return None
        statement, alias = found[0]
        return ".".join(filter(None, (getattr(statement, "module", None), alias.name)))

    def origin(self, name: str, home: Namespace) -> tuple[str, Namespace] | None:
        """The name and the module of a global that was imported from there."""
        for statement, alias in (*self._imports.get(name, ()), *self._imports.get("*", ())):
            place = "." * getattr(statement, "level", 0) + (getattr(statement, "module", None) or "")
            if place and (home.get("__package__") or not place.startswith(".")):
                module = sys.modules.get(importlib.util.resolve_name(place, home.get("__package__")))
                there, origin = name if alias.name == "*" else alias.name, getattr(module, "__dict__", {})
                if origin is not home and origin.get(there, MISSING) is home.get(name):
                    return there, origin
        return None

    def draws_by_chance(self, statements: Iterable[ast.AST]) -> bool:
        """Whether they, or the module's functions that they call, ask for random numbers or the time."""
        waiting, seen = list(statements), set()
        while waiting:
            for call in (part for part in _run_at_once(waiting.pop()) if isinstance(part, ast.Call)):
                name = last_name(call)
                if name in self._functions and name not in seen:
                    seen.add(name)
                    waiting += self._functions[name].body
                elif _CHANCE.fullmatch(name) or "random." in ast.unparse(call.func):
                    return True
        return False


def asks_about_releases(statements: Iterable[ast.stmt], home: Namespace) -> bool:
    """Whether they look at a library's version, or at what it has, as `hasattr(tl, "dot_scaled")` does."""
    for part in (part for statement in statements for part in _run_at_once(statement)):
        if isinstance(part, ast.Call) and last_name(part) in ("hasattr", "getattr") and len(part.args) > 1:
            owner = getattr(home.get(first_name(part.args[0]) or ""), "__name__", "")
            if isinstance(part.args[1], ast.Constant) and owner.partition(".")[0] in ("torch", "triton"):
                return True
        elif last_name(part) in _RELEASE:
            return True
    return False


def module_of(home: Namespace) -> Module:
    return _indexed(module_tree(home.get("__file__")))


_indexed = functools.lru_cache(maxsize=256)(Module)


def _run_at_once(node: ast.AST) -> Iterator[ast.AST]:
    """All of a statement but the functions in it."""
    waiting = [node]
    while waiting:
        yield (node := waiting.pop())
        is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        waiting += getattr(node, "decorator_list", ()) if is_function else ast.iter_child_nodes(node)


def _called(statements: Iterable[ast.stmt]) -> set[str | None]:
    parts = [part for statement in statements for part in _run_at_once(statement)]
    decorators = [decorator for part in parts for decorator in getattr(part, "decorator_list", ())]
    return {first_name(node) for node in (*decorators, *(p for p in parts if isinstance(p, ast.Call)))}


def _is_main(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _written(parts: Iterable[ast.AST]) -> set[str | None]:
    names = set()
    for node in parts:
        call = node.value if isinstance(node, ast.Expr) else None
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
            names.add(first_name(call))
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(first_name(node))
    return names
