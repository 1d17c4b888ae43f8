"""The filter above a table of shapes, read as people type it: `N = 768, k=4096 gate`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tiletune.autotune.store.stats.shapes import ShapeRow
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import spell
from tiletune.autotune.values.schema import Schema

# A comma parts terms, unless it stands between digits, as in a list. A list in brackets may hold spaces.
_WORD = r"(?:[^\s,;=]|(?<=\d),(?=\d))+"
_TERM = re.compile(rf"({_WORD})(?:\s*(=)+\s*([\[(][^\])]*[\])]|{_WORD})?)?|(=)")
_THOUSANDS = re.compile(r"\d{1,3}(?:,\d{3})+")


@dataclass(frozen=True)
class ShapeFilter:
    """A shape must have one of the values of each field, and each word in its name or as a field's value."""

    fields: Mapping[str, Sequence[Any]]
    words: Sequence[str]

    @classmethod
    def parse(cls, text: str, schema: Schema | None) -> Self:
        fields, words = defaultdict(list), list[str]()
        for word, equals, value, stray in _TERM.findall(text):
            if stray or (equals and not value):
                raise InputError(f"write FIELD=VALUE, with both sides, not {word + '='!r}")
            if not equals:
                words += [word.replace(",", "")] if _THOUSANDS.fullmatch(word) else word.casefold().split(",")
                continue
            if schema is None:
                raise InputError("searching by FIELD=VALUE needs a kernel")
            names = [field.name for field in schema.fields]
            name = word if word in names else next((n for n in names if n.lower() == word.lower()), word)
            fields[name].append(schema.parse_some({name: value})[name])
        return cls(fields, words)

    def apply(self, rows: list[ShapeRow]) -> list[ShapeRow]:
        for name, values in self.fields.items():
            rows = [row for row in rows if row.shape.get(name) in values]
        for word in self.words:
            rows = [
                row
                for row in rows
                if word in (row.name or "").casefold()
                or any(spell(value).casefold() == word for value in row.shape.values())
            ]
        return rows
