"""The statements of a module that give one of its globals its content."""

import ast
from collections.abc import Mapping
from typing import Any

from tiletune.autotune.declare.source import module_tree

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def assignments(name: str, home: Mapping[str, Any]) -> list[ast.stmt]:
    return [node for node in _body(home) if isinstance(node, ast.Assign) and _writes([node], name)]


def setters(name: str, home: Mapping[str, Any]) -> list[ast.stmt]:
    """What makes or fills the object `name` as the module is imported, decorated definitions too."""
    body = _body(home)
    registrars = {name} | {n.name for n in body if isinstance(n, ast.FunctionDef) and _writes(n.body, name)}

    def sets(node: ast.stmt) -> bool:
        if isinstance(node, _DEFINITIONS):
            return node.name == name or not registrars.isdisjoint(map(_root, node.decorator_list))
        return not _is_main(node) and _writes([node], name)

    return list(filter(sets, body))


def _body(home: Mapping[str, Any]) -> list[ast.stmt]:
    return module_tree(home.get("__file__") or "").body


def _is_main(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _writes(statements: list[ast.stmt], name: str) -> bool:
    """Whether they hold `name = …`, `name[…] = …`, `name.field = …` or a bare `name.method(…)`."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        stores = isinstance(getattr(node, "ctx", None), ast.Store)
        call = node.value if isinstance(node, ast.Expr) else None
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
            node, stores = call, True
        if stores and _root(node) == name:
            return True
    return False


def _root(node: ast.AST) -> str | None:
    """The `a` of `a.b[c](d)`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None
