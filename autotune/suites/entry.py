"""One row of a suite."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.schema import Schema

_REMARKS = frozenset(("note", "notes", "comment", "comments", "remark", "remarks", "description"))


@dataclass(frozen=True)
class Entry:
    """`kernel` is a name, `file.py:name` or `module:name`. `place` is for messages: "file.csv line 7"."""

    kernel: str
    fields: dict[str, Any]
    name: str | None = None
    place: str = ""

    def shape(self, schema: Schema) -> Shape:
        """The row as a shape of its kernel. An error names the row."""
        with blaming(self.place):
            return schema.parse(self.fields_of(schema))

    def typed(self, schema: Schema) -> Self:
        """The row with its texts read as the numbers, lists and booleans that they stand for."""
        return replace(self, fields=schema.parse_some(self.fields_of(schema)))

    def to_json(self) -> dict[str, Any]:
        return {**({"name": self.name} if self.name else {}), "kernel": self.kernel, **self.fields}

    def fields_of(self, schema: Schema) -> dict[str, Any]:
        """The fields under the schema's spelling of their names, whatever their case, less any remarks."""
        exact = {field.name for field in schema.fields}
        folded = {name.lower(): name for name in exact}
        fields: dict[str, Any] = {}
        for given, value in self.fields.items():
            name = given if given in exact else folded.get(given.lower(), given)
            if name in fields:
                raise InputError(f"{name} is given twice")
            if name in exact or name.lower() not in _REMARKS:
                fields[name] = value
        return fields


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}" if place else str(error)) from None
