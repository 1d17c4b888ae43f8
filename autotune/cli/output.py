"""Results go to standard output; progress and notices to standard error. Users' text is never markup."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from tiletune.autotune.values.mappings import Config, Shape, spell
from tiletune.autotune.values.schema import Schema

if TYPE_CHECKING:
    from tiletune.autotune.sweep.session import ShapeRequest

errors = Console(stderr=True, markup=False, highlight=False, emoji=False)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNWRAPPED = 1000


def printable(value: Any) -> str:
    return "-" if value is None else _CONTROL.sub("?", str(value))


def notice(message: str) -> None:
    errors.print(printable(message), soft_wrap=True)


def print_line(message: str) -> None:
    print(printable(message))


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A column whose title starts with `>` is aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in columns:
        table.add_column(
            title.lstrip(">"), justify="right" if title.startswith(">") else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    console.print(table)


def label_of(request: "ShapeRequest") -> str:
    schema = request.kernel.schema
    return request.name or f"{schema.name} {brief(request.shape, schema)}"


def in_order(config: Config, schema: Schema) -> Config:
    """The knobs in the order declared. A stored configuration has them by name."""
    return Config({knob: config[knob] for knob in schema.space if knob in config} | config)


def brief(shape: Shape, schema: Schema | None = None) -> str:
    """A shape for a table: without the fields at their defaults, and with long lists cut short."""
    usual = {f.name: f.default for f in schema.fields} if schema else {}
    usual["out_dtype"] = usual.get("out_dtype") or shape.get("dtype")
    texts = {name: spell(value) for name, value in shape.items() if value != usual.get(name)}
    return " ".join(f"{name}={text if len(text) <= 24 else text[:21] + '…'}" for name, text in texts.items())
