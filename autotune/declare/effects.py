"""What a kernel's code changes as it runs, and what it reads from outside the program.

Caches, counters and scratch tensors must stay out of a version. To find them, the source is walked once in
order, with each variable standing for all the live objects that it may hold. None of the code is run.
"""

import ast
import collections
import functools
import inspect
import itertools
import os
import pathlib
import types
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tiletune.autotune.declare import operators
from tiletune.autotune.declare.objects import (
    ARRAYS,
    KERNELS,
    MAPPINGS,
    SEQUENCES,
    SETS,
    Author,
    is_plain,
    item,
)
from tiletune.autotune.declare.outline import first_name, last_name, outline
from tiletune.autotune.declare.source import MISSING, Scope, definition

Values = list[Any]
ANY: Any = object()  # a key that the source does not spell out
_CONTAINERS = (*MAPPINGS, *SEQUENCES, *SETS)
_READING_METHODS = (
    *("get", "items", "keys", "values", "copy", "index", "count", "has_", "is", "_asdict", "_replace"),
    *("union", "intersection", "difference", "__getitem__", "__contains__"),
)
_WRITES_FIRST_ARGUMENT = ("store", "atomic_", "heappush", "heappop", "insort", "shuffle", "copyto")
_YIELDS_ELEMENTS = ("enumerate", "zip", "sorted", "reversed", "list", "tuple", "iter")
_READS_FILE = ("open", "load", "loadtxt", "fromfile", "load_file", "read_text", "read_bytes")
_MOST_ELEMENTS, _MOST_RECURSIONS = 256, 3


@dataclass(eq=False)
class _Instance:
    """Any object of a class that the code makes as it runs."""

    cls: type
    fields: dict[str, Values] = field(default_factory=dict)


@dataclass(frozen=True)
class _Operators:
    """`torch.ops`, or one of its namespaces."""

    namespace: str | None = None


class Effects:
    """The effects of calling `roots`.

    `variables` and `files` are those that the code reads by name, and `mentioned` the attributes it names.
    """

    def __init__(self, author: Author, roots: Iterable[Any]) -> None:
        self.author = author
        self.variables: set[str] = set()
        self.files: set[str] = set()
        self.mentioned: set[str] = set()
        self._written: dict[int, set[Any]] = {}
        self._receivers: set[int] = set()
        self._escaped: set[int] = set()
        self._results: dict[tuple[Any, ...], Values] = {}
        self._instances: dict[type, _Instance] = {}
        self._active: collections.Counter[Any] = collections.Counter()
        self._kept: list[Any] = []  # an id must not pass to another object
        for root in roots:
            self.call(root, [], {})

    def writes(self, owner: Any, key: Any = ANY) -> bool:
        """Whether the code may change that attribute or item, or with no key, all of them."""
        keys = self._written.get(id(owner), ())
        return ANY in keys or key in keys

    def touches(self, owner: Any) -> bool:
        return id(owner) in self._written

    def ignores(self, owner: Any, name: str) -> bool:
        """Whether the code only calls the object's methods, and nowhere names this attribute."""
        return id(owner) in self._receivers and id(owner) not in self._escaped and name not in self.mentioned

    def write(self, owner: Any, key: Any, values: Values) -> None:
        if isinstance(owner, _Instance):
            owner.fields[key] = _distinct(owner.fields.get(key, []) + values)
        elif not is_plain(owner):
            is_module = isinstance(owner, types.ModuleType)
            for target in owner.__mro__ if inspect.isclass(owner) else [vars(owner) if is_module else owner]:
                self._written.setdefault(id(target), set()).add(ANY if isinstance(owner, ARRAYS) else key)
                self._kept.append(target)

    def escape(self, values: Iterable[Any]) -> None:
        self._escaped.update(map(id, values))

    def attribute(self, owner: Any, name: str) -> Values:
        self.mentioned.add(name)
        if isinstance(owner, ARRAYS):
            return [owner]
        if owner is os:
            return [getattr(os, name)] if name in ("environ", "getenv") else []
        if owner is torch:
            return [_Operators()] if name == "ops" else []
        if isinstance(owner, _Operators):
            if owner.namespace is None:
                return [_Operators(name)]
            self._run_operator(f"{owner.namespace}::{name}")
            return []
        if name == "__dict__":
            self.escape([owner])
            return [owner]
        cls = owner.cls if isinstance(owner, _Instance) else owner if inspect.isclass(owner) else type(owner)
        if name == "__class__":
            return [cls]
        found = self.author.attribute(cls if isinstance(owner, _Instance) else owner, name)
        members = [vars(base)[name] for base in self.author.classes(cls) if name in vars(base)]
        if any(found is member for member in members):  # `super()` may reach all of them
            return [value for member in members for value in self._bind(member, owner, cls)]
        fields = owner.fields.get(name, []) if isinstance(owner, _Instance) else []
        if found is MISSING and not fields and not name.startswith("__") and self.author.classes(cls):
            return self.call_method(owner, "__getattr__")
        return fields if found is MISSING else [found]

    def _bind(self, member: Any, owner: Any, cls: type) -> Values:
        if isinstance(member, staticmethod):
            return [member.__func__]
        if isinstance(member, classmethod):
            return [functools.partial(member.__func__, cls)]
        if isinstance(member, property | functools.cached_property):
            return self.call(self.author.wrapped(member)[0], [[owner]], {})
        if owner is cls or not (inspect.isfunction(member) or self.author.wrapped(member)):
            return [member]
        self._receivers.add(id(owner))
        return [functools.partial(member, owner)]

    def call_method(self, owner: Any, name: str, args: Sequence[Values] = ()) -> Values:
        if inspect.isclass(owner) or not (isinstance(owner, _Instance) or self.author.classes(type(owner))):
            return []
        return [value for method in self.attribute(owner, name) for value in self.call(method, args, {})]

    def call(
        self, callee: Any, args: Sequence[Values], kwargs: dict[str, Values], jitted: bool = False
    ) -> Values:
        """The live objects that the call may return."""
        if self.author.wrote_function(callee, jitted):
            return self._run(callee, args, kwargs, jitted)
        if isinstance(callee, functools.partial):
            given = {name: [value] for name, value in callee.keywords.items()}
            return self.call(callee.func, [*([value] for value in callee.args), *args], given | kwargs)
        if inspect.ismethod(callee):
            return self.call(callee.__func__, [[callee.__self__], *args], kwargs)
        if inspect.isclass(callee):
            return self._construct(callee, args, kwargs)
        if name := operators.operator_name(callee):
            self._run_operator(name)
            return []
        if inner := self.author.wrapped(callee):
            return [v for part in inner for v in self.call(part, args, kwargs, isinstance(callee, KERNELS))]
        if isinstance(callee, torch.nn.Sequential):
            return [value for layer in callee for value in self.call(layer, args, kwargs)]
        method = "forward" if isinstance(callee, torch.nn.Module) else "__call__"
        return self.call_method(callee, method, args)

    def _construct(self, cls: type, args: Sequence[Values], kwargs: dict[str, Values]) -> Values:
        """Any method of an object that is made here may be called."""
        is_new, instance = cls not in self._instances, self._instances.setdefault(cls, _Instance(cls))
        for base in self.author.classes(cls):
            if "__init__" in vars(base):
                self.call(vars(base)["__init__"], [[instance], *args], kwargs)
        for base in self.author.classes(cls) if is_new else ():
            for member in list(vars(base).values()):
                is_code = inspect.isfunction(member) or self.author.wrapped(member)
                if is_code and not isinstance(member, classmethod | staticmethod):
                    self.call(member, [[instance]], {})
        return []

    def _run_operator(self, name: str) -> None:
        if (name,) not in self._results:
            self._results[name,] = []
            self.call(operators.definition_of(name), [], {})
            for statement, home in operators.registrations(name, self.author):
                _Walk(self, Scope(home), statement, {}).run([statement])

    def _run(self, function: Any, args: Sequence[Values], kwargs: dict[str, Values], jitted: bool) -> Values:
        code, defaults = function.__code__, function.__defaults__ or ()
        positional = code.co_varnames[: code.co_argcount]
        given = dict(zip(positional, args, strict=False)) | kwargs
        if jitted:  # device code can change nothing but the tensors that it is given
            self.escape(itertools.chain(*given.values()))
            given = {name: [v for v in values if isinstance(v, ARRAYS)] for name, values in given.items()}
        variables = {name: kept for name, values in given.items() if (kept := list(filter(_matters, values)))}
        key = (function, *((name, *map(id, values)) for name, values in variables.items()))
        if key in self._results or (jitted and not variables) or self._active[function] >= _MOST_RECURSIONS:
            return self._results.get(key, [])
        self._results[key] = []
        self._kept.append(list(variables.values()))
        if node := definition(function):
            usual = dict(zip(positional[::-1], defaults[::-1], strict=False)) | (
                function.__kwdefaults__ or {}
            )
            for name, value in usual.items():
                variables[name] = [*variables.get(name, ()), value]
            self._active[function] += 1
            body = node.body if isinstance(node.body, list) else [ast.Return(node.body)]
            self._results[key] = _Walk(self, Scope.of(function), node, variables, jitted).run(body)
            self._active[function] -= 1
        return self._results[key]


class _Walk:
    """One function's body. Each `_visit_` method gives the live objects that its node may stand for."""

    def __init__(
        self,
        effects: Effects,
        scope: Scope,
        node: ast.AST,
        variables: dict[str, Values],
        jitted: bool = False,
    ) -> None:
        self._effects, self._scope, self._variables = effects, scope, variables
        self._outside = {path.name for path in outline(node, jitted).paths}
        for name, (home, there) in effects.author.imported(
            outline(node, jitted).imports, scope.globals
        ).items():
            self._outside.discard(name)
            self._variables[name] = [home[there]] if there in home else []
        self._returned: Values = []
        self._opens_containers = self._met_container = False

    def run(self, body: Sequence[ast.AST]) -> Values:
        """Containers are opened in a second pass, when it is known which are this function's caches."""
        self._visit_all(body)
        if self._met_container:
            self._opens_containers = True
            self._visit_all(body)
        return _distinct(self._returned)

    def _visit(self, node: Any) -> Values:
        if visit := getattr(self, f"_visit_{type(node).__name__}".lower(), None):
            return visit(node)
        self._visit_all(ast.iter_child_nodes(node))
        return []

    def _visit_all(self, nodes: Iterable[Any]) -> Values:
        return [value for node in nodes if node for value in self._visit(node)]

    def _reached(self, values: Values) -> Values:
        """A function that the code has in hand may be called, by a library for instance."""
        for value in values:
            if callable(value) and not inspect.isclass(value):
                self._effects.call(value, [], {})
        return values

    def _elements(self, owners: Values) -> Values:
        found: Values = []
        for owner in owners:
            if isinstance(owner, ARRAYS):
                found.append(owner)
            elif isinstance(owner, (*_CONTAINERS, torch.nn.ModuleList)) and not self._effects.writes(owner):
                inside: Any = dict.values(owner) if isinstance(owner, dict) else owner
                kept = list(itertools.islice(filter(_matters, list(inside)), _MOST_ELEMENTS))
                self._met_container |= bool(kept) and not isinstance(owner, tuple)
                found += kept if self._opens_containers or isinstance(owner, tuple) else ()
        return self._reached(_distinct(found))

    def _assign(self, target: ast.AST | None, values: Values) -> None:
        if isinstance(target, ast.Name):
            if target.id in self._outside:
                self._effects.write(self._scope.holder(target.id), target.id, [])
            self._variables[target.id] = _distinct(self._variables.get(target.id, []) + values)
        elif isinstance(target, ast.Tuple | ast.List):
            unpacked = [value for value in values if not isinstance(value, tuple | list)]
            unpacked += self._elements([value for value in values if isinstance(value, tuple | list)])
            for part in target.elts:
                self._assign(part, unpacked)
        elif isinstance(target, ast.Attribute):
            for owner in self._visit(target.value):
                self._effects.write(owner, target.attr, values)
        elif isinstance(target, ast.Subscript):
            self._visit(target.slice)
            for owner in self._visit(target.value):
                self._effects.call_method(owner, "__setitem__")
                self._effects.write(owner, _key(target.slice), values)

    def _visit_constant(self, node: ast.Constant) -> Values:
        return [node.value] if isinstance(node.value, str) else []

    def _visit_name(self, node: ast.Name) -> Values:
        values = self._variables.get(node.id, [])
        if node.id in self._outside and (value := self._scope.get(node.id)) is not MISSING:
            values = [*values, value]
        return self._reached(values)

    def _visit_attribute(self, node: ast.Attribute) -> Values:
        return self._attribute(self._visit(node.value), node.attr)

    def _attribute(self, owners: Values, name: str) -> Values:
        return self._reached([v for owner in owners or [None] for v in self._effects.attribute(owner, name)])

    def _visit_subscript(self, node: ast.Subscript) -> Values:
        return self._item(self._visit(node.value), node.slice)

    def _item(self, owners: Values, key: ast.expr) -> Values:
        keys, found = self._visit(key), []
        for owner in owners:
            if owner is os.environ:
                self._effects.variables.update(_texts(keys))
            if isinstance(owner, collections.defaultdict):
                self._effects.write(owner, ANY, [])
            found += self._effects.call_method(owner, "__getitem__")
            found += self._effects.call_method(owner, "__missing__")
            if isinstance(owner, KERNELS):
                found.append(owner)
            elif _key(key) is not ANY and (value := item(owner, _key(key))) is not MISSING:
                found += self._reached([value])
            else:
                found += self._elements([owner])
        return found

    def _visit_call(self, node: ast.Call) -> Values:
        name, is_method = last_name(node), isinstance(node.func, ast.Attribute)
        owners = self._visit(node.func.value) if is_method else []  # type: ignore[attr-defined]
        callees = self._attribute(owners, name) if is_method else self._visit(node.func)
        args = [self._visit(argument) for argument in node.args]
        kwargs = {keyword.arg or "": self._visit(keyword.value) for keyword in node.keywords}
        found = [value for callee in callees for value in self._effects.call(callee, args, kwargs)]
        if not any(map(self._is_followed, callees)):
            self._note_outside_reads(node, owners + callees, args[0] if args else [])
            self._effects.escape(itertools.chain(*args, *kwargs.values()))
            for tensor in kwargs.get("out", ()):
                self._effects.write(tensor, ANY, [])
            found += self._library_function(name, node, args) if args else []
            found += [value for owner in owners for value in self._library_method(owner, name, node)]
        return self._reached(_distinct(found))

    def _is_followed(self, callee: Any) -> bool:
        callee = callee.func if isinstance(callee, functools.partial) else callee
        return self._effects.author.wrote_function(callee)

    def _note_outside_reads(self, node: ast.Call, called: Values, first: Values) -> None:
        if any(value is os.environ or value is os.getenv for value in called):
            self._effects.variables.update(_texts(first))
        elif last_name(node) in _READS_FILE:
            options = [getattr(part, "value", "") for part in (*node.args, *(k.value for k in node.keywords))]
            if not any(option in ("w", "wb", "w+", "a", "ab", "a+", "x", "r+") for option in options):
                paths = (value for value in called + first if isinstance(value, str | pathlib.PurePath))
                self._effects.files.update(map(str, paths))

    def _library_function(self, name: str, node: ast.Call, args: list[Values]) -> Values:
        first, key = args[0], _key(node.args[1]) if args[1:] else ANY
        if name in ("setattr", "__setattr__", "delattr") or name.startswith(_WRITES_FIRST_ARGUMENT):
            for owner in first:
                if name.endswith(("attr", "attr__")) or isinstance(owner, (*ARRAYS, list)):
                    self._effects.write(owner, key if "attr" in name else ANY, [])
        elif name == "getattr":
            names = [key] if key is not ANY else [n for owner in first for n in self._names_in(owner)]
            return [value for attribute in names for value in self._attribute(first, attribute)]
        elif name == "type":
            return self._attribute(first, "__class__")
        elif name == "next":
            return [value for owner in first for value in self._effects.call_method(owner, "__next__")]
        elif name in _YIELDS_ELEMENTS:
            return _packed(self._elements([*itertools.chain(*args)]))
        elif name == "partial":
            for callee in first:
                self._effects.call(callee, args[1:], {})
        elif name in (
            "vars",
            "Path",
            "wrap_triton",
            "make_block_ptr",
            "make_tensor_descriptor",
            "from_tensor",
        ):
            return first
        return []

    def _names_in(self, owner: Any) -> Iterable[str]:
        author = self._effects.author
        if isinstance(owner, types.ModuleType):
            return author.definitions(owner) if author.wrote(owner.__name__) else ()
        return author.attributes(owner) or ()

    def _library_method(self, owner: Any, name: str, node: ast.Call) -> Values:
        if isinstance(owner, ARRAYS):
            if (name.endswith("_") and not name.endswith("__")) or name.startswith(
                ("fill", "store", "atomic_")
            ):
                self._effects.write(owner, ANY, [])
            return [owner]
        if inspect.isclass(owner) and name == "apply":  # of torch.autograd.Function
            return self._attribute([owner], "forward") + self._attribute([owner], "backward")
        if not (isinstance(owner, _CONTAINERS) or owner is os.environ):
            return []
        is_keyed = name in ("get", "setdefault", "pop") and node.args and not isinstance(owner, SEQUENCES)
        if not name.startswith(_READING_METHODS) or name.endswith("_update"):
            self._effects.write(owner, _key(node.args[0]) if is_keyed else ANY, [])
        if is_keyed:
            return self._item([owner], node.args[0])
        return _packed(self._elements([owner])) if name in ("values", "items") else []

    def _visit_assign(self, node: ast.Assign) -> Values:
        for target in node.targets:
            paired = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
            pairs = zip(target.elts, node.value.elts, strict=False) if paired else [(target, node.value)]  # type: ignore[attr-defined]
            for part, value in pairs:
                self._assign(part, self._visit(value))
        return []

    def _visit_namedexpr(self, node: ast.NamedExpr | ast.AnnAssign) -> Values:
        self._assign(node.target, values := self._visit_all([node.value]))
        return values

    _visit_annassign = _visit_namedexpr

    def _visit_augassign(self, node: ast.AugAssign) -> Values:
        is_pointer = isinstance(node.target, ast.Name) and first_name(node.target) not in self._outside
        for changed in self._visit(node.target):
            if isinstance(changed, (list, dict, set) if is_pointer else (list, dict, set, *ARRAYS)):
                self._effects.write(changed, ANY, [])
        self._visit(node.value)
        self._assign(node.target, [])
        return []

    def _visit_delete(self, node: ast.Delete) -> Values:
        for target in node.targets:
            self._assign(target, [])
        return []

    def _visit_for(self, node: ast.For | ast.comprehension) -> Values:
        self._assign(node.target, self._elements(self._visit(node.iter)))
        self._visit_all(node.ifs if isinstance(node, ast.comprehension) else node.body + node.orelse)
        return []

    _visit_comprehension = _visit_for

    def _visit_listcomp(self, node: ast.ListComp) -> Values:
        self._visit_all(node.generators)
        return _packed(self._visit_all(n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)))

    _visit_setcomp = _visit_dictcomp = _visit_generatorexp = _visit_listcomp

    def _visit_withitem(self, node: ast.withitem) -> Values:
        for manager in self._visit(node.context_expr):
            self._effects.call_method(manager, "__exit__")
            self._assign(node.optional_vars, [manager, *self._effects.call_method(manager, "__enter__")])
        return []

    def _visit_tuple(self, node: ast.Tuple) -> Values:
        return _packed(self._visit_all(node.elts))

    _visit_list = _visit_tuple

    def _visit_boolop(self, node: ast.BoolOp) -> Values:
        return self._visit_all(node.values)

    def _visit_ifexp(self, node: ast.IfExp) -> Values:
        self._visit(node.test)
        return self._visit_all([node.body, node.orelse])

    def _visit_binop(self, node: ast.BinOp) -> Values:
        """A pointer plus an offset is still in its tensor, and a folder and a name make a path."""
        left, right = self._visit(node.left), self._visit(node.right)
        if isinstance(node.op, ast.Div):
            return [
                path / name for path in left if isinstance(path, pathlib.PurePath) for name in _texts(right)
            ]
        return [value for value in left + right if isinstance(value, ARRAYS)]

    def _visit_return(self, node: ast.Return | ast.Yield) -> Values:
        self._returned += self._visit_all([node.value])
        return []

    _visit_yield = _visit_return

    def _visit_functiondef(self, node: ast.FunctionDef) -> Values:
        self._visit_all([*node.args.defaults, *node.body])
        return []


def _matters(value: Any) -> bool:
    """Of texts, only what may name a variable of the environment or a file is followed."""
    if isinstance(value, str) and is_plain(value):
        return " " not in value and (value.isupper() or "." in value)
    return any(map(_matters, value)) if type(value) is tuple else not is_plain(value)


def _key(node: ast.expr) -> Any:
    return node.value if isinstance(node, ast.Constant) else ANY


def _texts(values: Values) -> list[str]:
    return [value for value in values if isinstance(value, str)]


def _packed(values: Values) -> Values:
    return [tuple(values)] if values else []


def _distinct(values: Values) -> Values:
    return list({id(value): value for value in values}.values())
