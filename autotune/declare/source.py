"""Finding the syntax tree of a live function or class."""

import ast
import contextlib
import functools
import inspect
import linecache
from typing import Any

Function = ast.FunctionDef | ast.Lambda


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> ast.Module:
    return ast.parse(text)


def module_tree(filename: str) -> ast.Module:
    return _parse("".join(linecache.getlines(filename)))


def definition(function: Any) -> Function | None:
    """The `def` or `lambda` that made `function`, or None where there is no source."""
    code = function.__code__
    found: list[Function] = []
    for node in ast.walk(module_tree(code.co_filename)):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if code.co_firstlineno == (node.decorator_list[0] if node.decorator_list else node).lineno:
                return node
        elif (
            isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and node.lineno == code.co_firstlineno
        ):
            found.append(node)
    # Several lambdas may share a line: ours is the innermost whose body holds our instructions.
    starts = [(line, column) for line, _, column, end in code.co_positions() if line and end]
    holding = [node for node in found if all(_holds(node, start) for start in starts)]
    return holding[-1] if holding else None


def _holds(node: Function, start: tuple[int, Any]) -> bool:
    return (node.lineno, node.col_offset) <= start <= (node.end_lineno, node.end_col_offset)


def scope_of(function: Any) -> dict[str, Any]:
    """The globals and enclosing variables that `function` can see."""
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a cell that is still empty
            scope[name] = cell.cell_contents
    return scope


def class_definition(cls: type) -> ast.ClassDef | None:
    filename = getattr(inspect.getmodule(cls), "__file__", None) or ""
    nodes = ast.walk(module_tree(filename))
    return next((n for n in nodes if isinstance(n, ast.ClassDef) and n.name == cls.__name__), None)


def canonical(node: Any) -> str:
    """A tree as text that ignores positions, docstrings, and the version of Python that parsed it."""
    if isinstance(node, list):
        return "[" + ",".join(canonical(item) for item in node if not _is_filler(item)) + "]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = (f"{name}={canonical(v)}" for name, v in ast.iter_fields(node) if v is not None and v != [])
    return f"{type(node).__name__}({','.join(fields)})"


def _is_filler(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
