"""What a piece of source says, less all that decides no result, and the outside names that it reads."""

import ast
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

_IGNORED_FIELDS = {"ctx", "kind", "returns", "type_comment", "type_params"}
_CHECKS = {"static_assert", "device_assert", "_check", "_assert", "_assert_async"}
_MESSAGES = {"print", "warn", "debug", "info", "warning", "error", "static_print", "device_print"}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Step(NamedTuple):
    """`.key`, or `[key]` and `.get(key)`."""

    key: Any
    is_attribute: bool


class Path(NamedTuple):
    """A name and the fixed steps from it, as in `settings.scales["q"]`."""

    name: str
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Outline:
    """`text` ignores positions, docstrings, annotations, messages, and the release of Python."""

    text: str
    paths: tuple[Path, ...]
    imports: tuple[ast.Import | ast.ImportFrom, ...]


@functools.lru_cache(maxsize=4096)
def outline(node: ast.AST, jitted: bool = False) -> Outline:
    """A function's decorators are no part of it. In a jitted one, annotations give types, and so stay."""
    writer = _Writer(jitted)
    text = writer.function(node) if isinstance(node, _SCOPES) else writer.scope([node], set())
    return Outline(text, tuple(writer.paths), tuple(writer.imports))


def last_name(node: ast.AST) -> str:
    """The `c` of `a.b.c` and of `a.b.c(d)`."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", getattr(node, "id", ""))


def first_name(node: ast.AST) -> str | None:
    """The `a` of `a.b[c](d)`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


class _Writer:
    def __init__(self, jitted: bool) -> None:
        self.paths: dict[Path, None] = {}
        self.imports: list[ast.Import | ast.ImportFrom] = []
        self._jitted = jitted
        self._bound: set[str] = set()
        self._declared: set[str] = set()

    def scope(self, nodes: list[Any], parameters: set[str]) -> str:
        """Writes code with variables of its own, and keeps only the paths that start outside it."""
        outer = self.paths, self._bound, self._declared
        self.paths, self._bound, self._declared = {}, parameters, set()
        text, local = self.write(nodes), self._bound - self._declared
        free = {path: None for path in self.paths if path.name not in local}
        self.paths, self._bound, self._declared = outer
        self.paths |= free
        return text

    def function(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> str:
        args = node.args
        parameters = [*args.posonlyargs, *args.args, *args.kwonlyargs, args.vararg, args.kwarg]
        body = node.body if isinstance(node.body, list) else [node.body]
        head = getattr(node, "name", "") + self.write(args)
        return head + self.scope(body, {parameter.arg for parameter in parameters if parameter})

    def write(self, node: Any) -> str:
        if isinstance(node, list):
            return f"[{','.join([self.write(item) for item in _without_filler(node)])}]"
        if not isinstance(node, ast.AST):
            return ascii(node)
        return getattr(self, f"_write_{type(node).__name__}".lower(), self._fields)(node)

    def _fields(self, node: ast.AST) -> str:
        fields = [
            f"{name}={self.write(value)}"
            for name in node._fields
            if name not in _IGNORED_FIELDS and (value := getattr(node, name, None)) not in (None, [])
        ]
        return f"{type(node).__name__}({','.join(fields)})"

    def _write_constant(self, node: ast.Constant) -> str:
        return ascii(node.value)

    def _write_name(self, node: ast.Name) -> str:
        if isinstance(node.ctx, ast.Store):
            self._bound.add(node.id)
        self.paths[Path(node.id, ())] = None
        return node.id

    def _write_attribute(self, node: ast.AST) -> str:
        if not (path := _path(node)):
            return self._fields(node)
        self.paths[path] = None
        return path.name + "".join([f".{key}" if dotted else f"[{key!a}]" for key, dotted in path.steps])

    _write_subscript = _write_attribute

    def _write_call(self, node: ast.Call) -> str:
        if isinstance(node.func, ast.Attribute) and node.func.attr == "get" and node.args:
            item = ast.Subscript(node.func.value, node.args[0])
            return "get" + self.write([item, *node.args[1:], *node.keywords])
        return self._fields(node)

    def _write_expr(self, node: ast.Expr) -> str:
        call = node.value
        if isinstance(call, ast.Call) and last_name(call) in _CHECKS and call.args:
            return self.write(call.args[0]) + self._without_wording(call)
        if isinstance(call, ast.Call) and last_name(call) in _MESSAGES:
            return self._without_wording(call)
        return self._fields(node)

    def _write_raise(self, node: ast.Raise) -> str:
        error = node.exc
        return "raise " + (self._without_wording(error) if isinstance(error, ast.Call) else self.write(error))

    def _without_wording(self, call: ast.Call) -> str:
        return self.write(
            [call.func, *(part for part in (*call.args, *call.keywords) if not _has_text(part))]
        )

    def _write_assert(self, node: ast.Assert) -> str:
        return f"assert {self.write(node.test)}"

    def _write_joinedstr(self, node: ast.JoinedStr) -> str:
        """Each version of Python cuts the literal parts in its own way."""
        parts = [
            part.value if isinstance(part, ast.Constant) else f"\0{self.write(part)}\0"
            for part in node.values
        ]
        return "f" + ascii("".join(parts))  # type: ignore[arg-type]

    def _write_arg(self, node: ast.arg) -> str:
        return node.arg + self._annotation(node.annotation)

    def _write_annassign(self, node: ast.AnnAssign) -> str:
        plain = ast.Assign([node.target], node.value) if node.value else node.target
        return self.write(plain) + self._annotation(node.annotation)

    def _annotation(self, node: ast.expr | None) -> str:
        kept = node and (last_name(node) != "tensor" if self._jitted else last_name(node) == "constexpr")
        return f":{self.write(node)}" if kept else ""

    def _write_functiondef(self, node: ast.FunctionDef) -> str:
        self._bound.add(node.name)
        outer, self._jitted = self._jitted, any(last_name(d) == "jit" for d in node.decorator_list)
        text = self.write(node.decorator_list) + self.function(node)
        self._jitted = outer
        return text

    _write_asyncfunctiondef = _write_functiondef
    _write_lambda = function

    def _write_classdef(self, node: ast.ClassDef) -> str:
        """A method sees none of the names that its class binds, so these hide no global."""
        outer, self._bound = self._bound | {node.name}, set()
        text, self._bound = self._fields(node), outer
        return text

    def _write_listcomp(self, node: ast.ListComp) -> str:
        first = self.write(node.generators[0].iter)  # it is evaluated outside
        return type(node).__name__ + first + self.scope(list(ast.iter_child_nodes(node)), set())

    _write_setcomp = _write_dictcomp = _write_generatorexp = _write_listcomp

    def _write_global(self, node: ast.Global | ast.Nonlocal) -> str:
        self._declared.update(node.names)
        return self._fields(node)

    _write_nonlocal = _write_global

    def _write_import(self, node: ast.Import | ast.ImportFrom) -> str:
        self.imports.append(node)
        return self._fields(node)

    _write_importfrom = _write_import

    def _write_excepthandler(self, node: ast.ExceptHandler | ast.MatchAs) -> str:
        self._bound.add(node.name or "")
        return self._fields(node)

    _write_matchas = _write_excepthandler


def _path(node: ast.AST | None) -> Path | None:
    steps: list[Step] = []
    while not isinstance(node, ast.Name):
        if isinstance(node, ast.Attribute):
            steps.append(Step(node.attr, True))
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            steps.append(Step(node.slice.value, False))
        else:
            return None
        node = node.value
    return Path(node.id, tuple(reversed(steps)))


def _has_text(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Constant) and isinstance(part.value, str) for part in ast.walk(node))


def _without_filler(nodes: list[Any]) -> Iterator[Any]:
    """Leaves out docstrings, and the `message = …` that stands right before a `raise`."""
    for node, following in itertools.zip_longest(nodes, nodes[1:]):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            continue
        before_raise = isinstance(following, ast.Raise) and isinstance(node, ast.Assign)
        if not (before_raise and isinstance(node.targets[0], ast.Name) and _has_text(node.value)):
            yield node
