"""Finding the syntax tree of a live function or class, and the names that it can see."""

import ast
import contextlib
import functools
import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CellType
from typing import Any

Function = ast.FunctionDef | ast.Lambda
Namespace = dict[str, Any]
MISSING: Any = object()


@dataclass
class Scope:
    """A module's globals, and the variables of the functions around a piece of code."""

    globals: Namespace
    cells: dict[str, CellType] = field(default_factory=dict)

    @classmethod
    def of(cls, function: Any) -> "Scope":
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        return cls(function.__globals__, dict(cells))

    def holder(self, name: str) -> CellType | Namespace:
        return self.cells.get(name, self.globals)

    def get(self, name: str) -> Any:
        if name not in self.cells:
            return self.globals.get(name, MISSING)
        with contextlib.suppress(ValueError):  # a cell that is still empty
            return self.cells[name].cell_contents
        return MISSING


def scope_of(function: Any) -> Namespace:
    """The globals and enclosing variables that `function` can see."""
    scope = Scope.of(function)
    return scope.globals | {name: value for name in scope.cells if (value := scope.get(name)) is not MISSING}


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # a compiled module, or a file that is being edited
        return ast.Module([], [])


def module_text(filename: str | None) -> str:
    return "".join(linecache.getlines(filename or ""))


def module_tree(filename: str | None) -> ast.Module:
    return _parse(module_text(filename))


def definition(function: Any) -> Function | None:
    """The `def` or `lambda` that made `function`, or None where there is no source."""
    code = function.__code__
    found: list[Function] = []
    for node in _around(module_tree(code.co_filename), code.co_firstlineno):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if code.co_firstlineno == _first_line(node):
                return node
        elif (
            isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and node.lineno == code.co_firstlineno
        ):
            found.append(node)
    # Several lambdas may share a line: ours is the innermost whose body holds our instructions.
    starts = [(line, column) for line, _, column, end in code.co_positions() if line and end]
    holding = [node for node in found if all(_holds(node, start) for start in starts)]
    return holding[-1] if holding else None


def _around(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """The nodes that span a line, outermost first."""
    for child in ast.iter_child_nodes(node):
        if not hasattr(child, "lineno") or _first_line(child) <= line <= child.end_lineno:  # type: ignore[attr-defined]
            yield child
            yield from _around(child, line)


def _first_line(node: Any) -> int:
    return (getattr(node, "decorator_list", None) or [node])[0].lineno


def _holds(node: Function, start: tuple[int, Any]) -> bool:
    return (node.lineno, node.col_offset) <= start <= (node.end_lineno, node.end_col_offset)


def home_of(cls: type) -> Namespace:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})


def class_definitions(cls: type) -> list[ast.ClassDef]:
    """Several where the branches of a condition each define it."""
    tree = module_tree(home_of(cls).get("__file__"))

    def named(nodes: Any) -> list[ast.ClassDef]:
        return [node for node in nodes if isinstance(node, ast.ClassDef) and node.name == cls.__name__]

    return (cls.__qualname__ == cls.__name__ and named(tree.body)) or named(ast.walk(tree))
