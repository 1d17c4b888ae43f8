"""What can be known of a kernel without importing it: its fields, its knobs, and what is legal."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import simpleeval

from tiletune.autotune.values.errors import InputError, unknown
from tiletune.autotune.values.fields import Field, kind_of, read
from tiletune.autotune.values.mappings import Config, Shape, spell

Where = Callable[[Config, Shape], bool]
_FUNCTIONS = {"min": min, "max": max, "abs": abs, "len": len, "int": int, "bool": bool}


@dataclass(frozen=True)
class Schema:
    """A kernel's public face. A built-in family lists its own as `SCHEMAS` in its `schema.py`.

    `target` says where the kernel is declared, as `module:name` or `file.py:name`. `complete` fills the
    fields that follow from others and refuses those that disagree. Any `nearest` field is the author's word
    that every legal configuration is right on every shape. Functions are not stored, so a stored
    schema carries `where` as `where_expression`: "True" if there is none, and None if it cannot travel.
    """

    name: str
    fields: tuple[Field, ...]
    space: Mapping[str, tuple[Any, ...]]
    nearest: tuple[str, ...]
    target: str = ""
    where_expression: str | None = "True"
    where: Where | None = field(default=None, compare=False)
    complete: Callable[[dict[str, Any]], dict[str, Any]] | None = field(default=None, compare=False)

    def parse(self, raw: Mapping[str, Any]) -> Shape:
        """A whole shape, defaults filled in, from texts or JSON values."""
        values = {f.name: f.default for f in self.fields if f.default is not None} | self.parse_some(raw)
        if missing := [f.name for f in self.fields if f.required and f.name not in values]:
            raise InputError(f"{self.name} needs {', '.join(missing)}: give {missing[0]}=VALUE")
        if self.complete:
            values = self.complete(values)
        return Shape((f.name, values[f.name]) for f in self.fields if f.name in values)

    def parse_some(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        """Only the fields given, for use as a filter."""
        fields = {f.name: f for f in self.fields}
        for name in raw:
            if name not in fields:
                raise unknown(f"field of {self.name}:", name, fields)
        return {name: fields[name].parse(value) for name, value in raw.items() if value is not None}

    def parse_knob(self, knob: str, raw: Any) -> Any:
        """A knob's value. It may lie outside the space, but must be of the same kind as those in it."""
        if knob not in self.space:
            raise unknown(f"knob of {self.name}:", str(knob), self.space)
        values = self.space[knob]
        for value in values:
            if spell(value) == spell(raw):
                return value
        kinds = {kind_of(value) for value in values}
        try:
            return read(kinds.pop() if len(kinds) == 1 else "any", raw)
        except (TypeError, ValueError):
            raise InputError(f"config: {knob} takes values such as {spell(values)}, not {raw!r}") from None

    @property
    def sizes(self) -> tuple[str, ...]:
        """The fields that say how large a problem is."""
        return self.nearest or tuple(f.name for f in self.fields if f.kind in ("int", "any"))

    def visible(self, shape: Shape) -> Shape:
        """The part of a shape that a call can see."""
        hidden = {f.name for f in self.fields if f.hidden}
        return Shape((name, value) for name, value in shape.items() if name not in hidden)

    def allows(self, config: Config, shape: Shape) -> bool:
        """Whether `config` is known to be legal for `shape`."""
        if self.where is not None:
            return bool(self.where(config, shape))
        if self.where_expression in (None, "True"):
            return self.where_expression is not None
        evaluator = simpleeval.SimpleEval(names={"config": config, "shape": shape}, functions=_FUNCTIONS)
        evaluator.nodes[ast.Tuple] = evaluator.nodes[ast.List] = lambda n: tuple(map(evaluator._eval, n.elts))
        try:
            return bool(evaluator.eval(self.where_expression))
        except (simpleeval.InvalidExpression, ArithmeticError, LookupError, SyntaxError, TypeError):
            return False

    def may_allow(self, config: Config, shape: Shape) -> bool:
        """As `allows`, but a `where` that could not be stored forbids nothing."""
        return (self.where is None and self.where_expression is None) or self.allows(config, shape)

    def has_in_space(self, config: Config) -> bool:
        return all(value in self.space.get(knob, ()) for knob, value in config.items())

    def to_json(self) -> dict[str, Any]:
        """Everything but the functions and `target`, which is a place on one machine."""
        return {
            "name": self.name,
            "fields": [asdict(f) for f in self.fields],
            "space": {knob: list(values) for knob, values in self.space.items()},
            "nearest": list(self.nearest),
            "nearest_declared": True,
            "where": None if self.where and self.where_expression == "True" else self.where_expression,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any], target: str = "") -> Self:
        fields = tuple(Field(**Shape(f)) for f in data["fields"])
        space = {knob: tuple(_frozen(v) for v in values) for knob, values in data["space"].items()}
        # Release 0.1.0 stored fields that it had guessed, which are nobody's word.
        nearest = tuple(data["nearest"]) if data.get("nearest_declared") else ()
        return cls(data["name"], fields, space, nearest, target, data["where"])


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
