"""A kernel's version: a hash of the code that decides its result, and of the values that this code reaches.

Triton's own `cache_key` cannot serve: it changes with a comment or a shifted line.
"""

import ast
import contextlib
import copy
import dataclasses
import enum
import functools
import hashlib
import inspect
import os
import pathlib
import re
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any

import numpy
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes

from tiletune.autotune.declare import operators
from tiletune.autotune.declare.effects import Effects
from tiletune.autotune.declare.objects import (
    ARRAYS,
    KERNELS,
    MAPPINGS,
    SEQUENCES,
    SETS,
    Author,
    is_dunder,
    is_plain,
    item,
)
from tiletune.autotune.declare.outline import Step, first_name, last_name, outline
from tiletune.autotune.declare.setters import Module, asks_about_releases, module_of
from tiletune.autotune.declare.source import MISSING, Namespace, Scope, class_definitions, definition, home_of
from tiletune.autotune.values.evidence import VERSION_DIGITS
from tiletune.autotune.values.mappings import digest

_MOST_BYTES = 4 << 20
_MOST_DEPTH = 32
# A function that Triton has renamed keeps its first name, so that an upgrade changes no kernel's version.
_FIRST_NAMES = {"triton.experimental.gluon.language._core.barrier": "thread_barrier"}
# These say where a process runs, and not what it works out.
_PLACEMENT = re.compile(r"TRITON_INTERPRET|(LOCAL_)?RANK|\w+_VISIBLE_DEVICES|TILETUNE_\w+")
_CHANGES = "~"


def code_version(launch: Any, *others: Any) -> str:
    """Hashes `launch`, `others`, and all the code and data of their author's that they reach.

    The decorators of `launch` are left out: they hold the search space, which decides no result.
    """
    root = inspect.unwrap(launch) if inspect.isfunction(launch) else launch
    while not inspect.isfunction(root) and hasattr(root, "fn"):
        root = root.fn
    effects = Effects(Author(root.__module__), (launch, *others))
    reach = _Reach(root, effects)
    heads = [reach.describe(value) for value in (launch, *others)]
    outside = {*map(_variable, effects.variables), *map(_file, effects.files)} - {""}
    return digest(*heads, *sorted(reach.texts() | outside))[:VERSION_DIGITS]


@dataclasses.dataclass
class _Origin:
    """The statements that may have made the value in hand, and whether all of it could be described."""

    module: Module
    statements: Sequence[ast.stmt]
    is_described: bool = True


class _Reach:
    def __init__(self, root: Any, effects: Effects) -> None:
        self._root, self._effects, self._author = root, effects, effects.author
        self._origin = _anywhere_in(root.__globals__)
        self._waiting: list[functools.partial[str]] = []
        self._seen: set[Any] = set()
        self._open: set[int] = set()

    def texts(self) -> set[str]:
        """A text for each function, class and statement that was reached."""
        texts = set()
        while self._waiting:
            texts.add(self._waiting.pop()())
        return texts

    def _follow(self, key: Any, write: Any, *args: Any) -> None:
        if key not in self._seen:
            self._seen.add(key)
            self._waiting.append(functools.partial(write, *args))

    def describe(self, value: Any, jitted: bool = False) -> str:
        """A text for a value. The code behind it is left for `texts`."""
        if is_plain(value):
            return _plain(value)
        if id(value) in self._open or len(self._open) > _MOST_DEPTH:
            return "..."
        self._origin.is_described &= not self._effects.touches(value)
        self._open.add(id(value))
        try:
            return self._describe_code(value, jitted) or self._describe_data(value)
        finally:
            self._open.discard(id(value))

    def _describe_code(self, value: Any, jitted: bool) -> str | None:
        author = self._author
        if author.wrote_function(value, jitted):
            self._follow((value, jitted), self._function, value, jitted)
            return self._function_name(value, jitted)
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        if inspect.ismethod(value):
            return self.describe((value.__func__, value.__self__))
        if inspect.isclass(value) and author.wrote(value.__module__):
            self._follow(id(value), self._class, value)
            return value.__name__
        if isinstance(value, ModuleType):
            if not author.wrote(value.__name__):
                return value.__name__
            self._follow(id(value), self._module, value)
            return "module"
        if name := operators.operator_name(value):
            return self._operator(name) + value.__name__
        if inner := author.wrapped(value):
            return ",".join(sorted(self.describe(part, isinstance(value, KERNELS)) for part in inner))
        is_named = callable(value) and not author.classes(type(value)) and hasattr(value, "__name__")
        return _library_name(value) if is_named else None

    def _describe_data(self, value: Any) -> str:
        if isinstance(value, tl.constexpr):
            return self.describe(value.value)
        if isinstance(value, enum.Enum):
            return f"{self.describe(type(value))}.{value.name}={self.describe(value.value)}"
        if isinstance(value, pathlib.PurePath):  # each checkout has its own
            return "path"
        state = self._author.attributes(value)
        if state is None and not isinstance(value, (*ARRAYS, *MAPPINGS, *SEQUENCES, *SETS)):
            self._origin.is_described = False
            return "?" if self._author.builds_on(type(value).__module__) else type(value).__name__
        kind = "" if state is None else self.describe(type(value))
        if self._effects.writes(value):
            return kind + _CHANGES
        read = [(name, v) for name, v in (state or {}).items() if not self._effects.ignores(value, name)]
        return kind + self._entries(value, read) + self._content(value)

    def _content(self, value: Any) -> str:
        if isinstance(value, ARRAYS):
            return self._array(value)
        if isinstance(value, MAPPINGS):
            return self._entries(value, list(value.items()))
        if isinstance(value, SETS):
            return str(sorted(map(self.describe, list(value))))
        if isinstance(value, SEQUENCES):
            parts = [part for i, part in enumerate(list(value)) if not self._effects.writes(value, i)]
            return f"({','.join(map(self.describe, parts))})"
        return ""

    def _entries(self, owner: Any, entries: Iterable[tuple[Any, Any]]) -> str:
        steady = [(key, value) for key, value in entries if not self._effects.writes(owner, key)]
        return ";".join(sorted(f"{self.describe(key)}:{self.describe(value)}" for key, value in steady))

    def _array(self, value: Any) -> str:
        """Its elements count, unless they are many, are trained, or were drawn at random."""
        origin, head = self._origin, f"{value.dtype}{list(value.shape)}"
        is_steady = type(value) in ARRAYS and not origin.module.draws_by_chance(origin.statements)
        if is_steady and (data := _bytes(value)) is not None:
            return head + hashlib.sha256(data).hexdigest()
        origin.is_described = False
        return head

    def _function_name(self, function: Any, jitted: bool) -> str:
        """It tells two lambdas apart, and two closures of one `def`."""
        node, scope = definition(function), Scope.of(function)
        steady = [name for name, cell in scope.cells.items() if not self._effects.writes(cell, name)]
        enclosed = [_plain(value) for value in map(scope.get, sorted(steady)) if is_plain(value)]
        return digest(outline(node, jitted).text if node else function.__name__, *enclosed)

    def _function(self, function: Any, jitted: bool) -> str:
        node, scope = definition(function), Scope.of(function)
        self._origin = _anywhere_in(scope.globals)
        head = self._function_name(function, jitted)
        head += self.describe((function.__defaults__, function.__kwdefaults__))
        if node is None:
            return head + self._bytecode(function.__code__, scope)
        decorators = [
            decorator
            for decorator in getattr(node, "decorator_list", ())
            if (
                first_name(decorator) == "torch"
                if function is self._root
                else last_name(decorator) != "tunable"
            )
        ]
        return head + "".join(self._tree(part, scope, jitted) for part in (node, *decorators))

    def _bytecode(self, code: CodeType, scope: Scope) -> str:
        constants = [
            self._bytecode(c, scope) if inspect.iscode(c) else self.describe(c) for c in code.co_consts
        ]
        reached = [self._name(name, (), scope) for name in (*code.co_names, *code.co_freevars)]
        return f"{code.co_code.hex()}{code.co_names}{constants}{reached}"

    def _class(self, cls: type) -> str:
        """Its attributes as they are now, and those of its lines that no live method stands for."""
        nodes, home = class_definitions(cls), home_of(cls)
        self._origin = _anywhere_in(home)
        members = dict(self._members(cls, nodes))
        functions = [part for member in members.values() for part in self._author.wrapped(member) or [member]]
        live = [definition(function) for function in functions if inspect.isfunction(function)]
        text = self.describe(cls.__bases__) + self._entries(cls, members.items())
        for node in map(copy.copy, nodes):
            node.body = [statement for statement in node.body if statement not in live]
            text += self._tree(node, Scope(home))
        if dataclasses.is_dataclass(cls):  # with slots, the class keeps no defaults of its own
            text += self.describe([field.default for field in dataclasses.fields(cls)])
        return text + ("" if self._origin.is_described else _variables_in(nodes))

    def _members(self, cls: type, nodes: list[ast.ClassDef]) -> Iterator[tuple[str, Any]]:
        """Less what Python and torch add to a class, which differs from release to release."""
        statements = [statement for node in nodes for statement in node.body]
        written = {getattr(statement, "name", None) for statement in statements}
        for statement in statements:
            written.update(
                map(first_name, getattr(statement, "targets", [getattr(statement, "target", None)]))
            )
        choices = dict(cls.__members__) if issubclass(cls, enum.Enum) else {}
        fields = getattr(cls, "_fields", ()) if issubclass(cls, tuple) else ()
        yield from getattr(cls, "_field_defaults", {}).items() if fields else ()
        for name, member in (dict(vars(cls)) | choices).items():
            is_field = name in fields or inspect.ismemberdescriptor(member)
            is_own = name in written and (callable(member) or not is_dunder(name))
            is_own |= name in self._effects.mentioned and not name.endswith("_") and not callable(member)
            if not is_field and (is_own or not name.startswith("_")):
                yield name, member

    def _module(self, module: ModuleType) -> str:
        names = sorted(self._author.definitions(module))
        return str([(name, self._global(name, (), vars(module))) for name in names])

    def _operator(self, name: str) -> str:
        self._follow(name, self.describe, operators.definition_of(name))
        if ("registrations", name) not in self._seen:
            self._seen.add(("registrations", name))
            for statement, home in operators.registrations(name, self._author):
                self._follow((id(home), statement), self._statement, statement, home, None)
        return name

    def _statement(self, statement: ast.stmt, home: Namespace, sets: str | None) -> str:
        self._origin = _Origin(module_of(home), [statement])
        parts = (
            [statement, *statement.decorator_list] if isinstance(statement, ast.FunctionDef) else [statement]
        )
        return "".join(self._tree(part, Scope(home), skipped=sets) for part in parts)

    def _tree(self, node: ast.AST, scope: Scope, jitted: bool = False, skipped: str | None = None) -> str:
        source = outline(node, jitted)
        imported = self._author.imported(source.imports, scope.globals)
        reached = set()
        for name, steps in source.paths:
            if name in imported:
                reached.add(f"{name}={self._global(imported[name].name, steps, imported[name].home)}")
            elif name != skipped and (text := self._name(name, steps, scope)):
                reached.add(f"{name}={text}")
        return source.text + str(sorted(reached))

    def _name(self, name: str, steps: Sequence[Step], scope: Scope) -> str:
        if name not in scope.cells:
            return self._global(name, steps, scope.globals)
        if self._effects.writes(scope.cells[name], name):
            return _CHANGES
        return "" if scope.get(name) is MISSING else self._path(scope.get(name), steps)

    def _global(self, name: str, steps: Sequence[Step], home: Namespace) -> str:
        """A global counts by its value and by the lines that set it, or by those alone if it is unsteady."""
        value, is_rebound = home.get(name, MISSING), self._effects.writes(home, name)
        if is_dunder(name) or name == "INTERPRETING" or (value is MISSING and not is_rebound):
            return ""
        module = module_of(home)
        if isinstance(value, ModuleType) and not is_rebound:
            library = "" if self._author.wrote(value.__name__) else module.imported_as(name) or value.__name__
            return library + (self._path(value, steps) if steps or not library else "")
        is_constant = not is_rebound and (is_plain(value) or isinstance(value, tl.constexpr | tuple))
        lines = self._lines(name, home, whole=is_rebound or not (is_constant or self._is_code(value)))
        *_, (last_home, last_lines) = lines
        outer, self._origin = self._origin, _Origin(module_of(last_home), last_lines or module.body)
        if is_rebound or self._is_unsteady(value, last_lines, last_home):
            text, self._origin.is_described = _CHANGES, False
        else:
            text = self._path(value, steps)
        is_described, self._origin = self._origin.is_described, outer
        for place, statements in lines if not (is_constant and is_described) else ():
            for statement in statements:
                self._follow((id(place), statement, name), self._statement, statement, place, name)
            text += "" if is_described else _variables_in(statements)
        return text

    def _is_code(self, value: Any) -> bool:
        is_wrapper = self._author.wrapped(value) and not isinstance(value, torch.library.CustomOpDef)
        return bool(is_wrapper) or inspect.isroutine(value) or inspect.isclass(value)

    def _is_unsteady(self, value: Any, lines: Sequence[ast.stmt], home: Namespace) -> bool:
        """A number drawn by chance, or a flag or an alias that depends on a library's release."""
        value = value.value if isinstance(value, tl.constexpr) else value
        if is_plain(value) and module_of(home).draws_by_chance(lines):
            return True
        is_whole = is_plain(value) or isinstance(value, tuple) or self._is_code(value)
        return is_whole and asks_about_releases(lines, home)

    def _lines(self, name: str, home: Namespace, whole: bool) -> list[tuple[Namespace, list[ast.stmt]]]:
        """What sets a global in its module, and in those that it was imported through."""
        found: list[tuple[Namespace, list[ast.stmt]]] = []
        # The line that makes another tunable holds its search space.
        is_tunable = type(home.get(name)).__module__ == "tiletune.autotune.declare.tunable"
        while self._author.wrote(home.get("__name__")) and not any(home is seen for seen, _ in found):
            module = module_of(home)
            found.append(
                (home, [] if is_tunable else module.setters(name) if whole else module.assignments(name))
            )
            name, home = module.origin(name, home) or (name, home)
        return found or [(home, [])]

    def _path(self, value: Any, steps: Sequence[Step]) -> str:
        """Describes only the part of a value that the steps lead to."""
        for index, (key, is_attribute) in enumerate(steps):
            rest = steps[index + 1 :]
            if isinstance(value, ModuleType):
                return self._of_module(value, key, rest) if is_attribute else ""
            if self._effects.writes(value, key):
                self._origin.is_described = False
                is_authors = self._author.classes(value if inspect.isclass(value) else type(value))
                return _CHANGES + "".join(map(self.describe, is_authors))
            part = self._author.attribute(value, key) if is_attribute else item(value, key)
            if part is MISSING and type(value) is dict and not is_attribute:
                return f"no {key!a}"
            if part is MISSING or (is_attribute and hasattr(type(part), "__get__")):
                break
            value = part
        else:
            index = len(steps)
        return f"{[key for key, _ in steps[:index]]!a}{self.describe(value)}"

    def _of_module(self, module: ModuleType, name: str, steps: Sequence[Step]) -> str:
        if module is torch and name == "ops" and len(steps) > 1:
            return self._operator(f"{steps[0].key}::{steps[1].key}")
        value = self._author.attribute(module, name)
        if self._author.wrote(module.__name__):
            is_lazy = value is not MISSING and name not in vars(module)
            return name + (self._path(value, steps) if is_lazy else self._global(name, steps, vars(module)))
        return self._path(value, steps) if callable(value) or (steps and inspect.ismodule(value)) else ""


def _anywhere_in(home: Namespace) -> _Origin:
    return _Origin(module_of(home), module_of(home).body)


def _plain(value: Any) -> str:
    if isinstance(value, tl.dtype | numpy.dtype):
        return str(value)
    return ascii(value.item() if isinstance(value, numpy.generic) else value)


def _library_name(value: Any) -> str:
    module = getattr(value, "__module__", None) or getattr(value, "__objclass__", type(value)).__module__
    name = _FIRST_NAMES.get(f"{module}.{value.__name__}", value.__name__)
    return f"{module.partition('.')[0].lstrip('_')}.{name}"


def _bytes(value: Any) -> bytes | None:
    if isinstance(value, numpy.ndarray):
        return None if value.dtype.hasobject or value.nbytes > _MOST_BYTES else value.tobytes()
    if value.is_meta or value.layout != torch.strided or value.is_quantized or value.nbytes > _MOST_BYTES:
        return None
    if value.is_cuda and torch.cuda.is_current_stream_capturing():  # a copy to the host would end the capture
        return None
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.detach().flatten())
        return flat.view(torch.uint8).numpy().tobytes()


def _variable(name: str) -> str:
    value = os.environ.get(name)
    return "" if value is None or _PLACEMENT.fullmatch(name) else f"${name}={value!a}"


def _variables_in(statements: Iterable[ast.stmt]) -> str:
    """The environment's variables that these lines read, for a value that has moved on since."""
    names = set()
    for node in (node for statement in statements for node in ast.walk(statement)):
        reader = node.func if isinstance(node, ast.Call) else getattr(node, "value", None)
        if not (isinstance(node, ast.Call | ast.Subscript) and reader):
            continue
        if {"environ", "getenv"} & {last_name(reader), last_name(getattr(reader, "value", reader))}:
            names |= {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
    return "".join(sorted(_variable(name) for name in names if isinstance(name, str)))


def _file(name: str) -> str:
    path = pathlib.Path(name)
    with contextlib.suppress(OSError):
        if path.is_file() and 0 < path.stat().st_size <= _MOST_BYTES:
            return hashlib.sha256(path.read_bytes()).hexdigest()
    return ""
