"""Results go to standard output; progress and notices to standard error. Users' text is never markup."""

import functools
import json
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from tiletune.autotune.values.mappings import Config, Shape, spell
from tiletune.autotune.values.schema import Schema

if TYPE_CHECKING:
    from tiletune.autotune.sweep.session import ShapeRequest

errors = Console(stderr=True, markup=False, highlight=False, emoji=False)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_GAP = "  "


def printable(value: Any) -> str:
    return "-" if value is None else _CONTROL.sub("?", str(value))


def notice(message: str) -> None:
    errors.print(printable(message), soft_wrap=True)


def print_line(message: str) -> None:
    print(printable(message))


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A column whose title starts with `>` is aligned to the right. Only a terminal's lines are wrapped.

    Rich's tables take a millisecond for each row, and a sweep has tens of thousands.
    """
    table = [
        [title.lstrip(">") for title in columns],
        *([printable(v).expandtabs() for v in row] for row in rows),
    ]
    widths = [max(map(_width, set(column))) for column in zip(*table, strict=True)]
    if sys.stdout.isatty():
        room = shutil.get_terminal_size().columns - len(_GAP) * (len(widths) - 1)
        while sum(widths) > max(room, len(widths)):
            widths[widths.index(max(widths))] -= 1
    # Most cells of a column repeat, so each text is laid out once.
    layouts = [
        functools.cache(functools.partial(_laid_out, w, t.startswith(">")))
        for w, t in zip(widths, columns, strict=True)
    ]
    texts = [
        _joined([layout(cell) for layout, cell in zip(layouts, row, strict=True)], widths) for row in table
    ]
    print(texts[0], "─" * (sum(widths) + len(_GAP) * (len(widths) - 1)), *texts[1:], sep="\n")


def _width(cell: str) -> int:
    return max(map(cell_len, cell.split("\n")))


def _laid_out(width: int, to_right: bool, cell: str) -> list[str]:
    """The cell's lines, each exactly `width` wide."""
    lines = [cell]
    if "\n" in cell or cell_len(cell) > width:
        lines = [line.plain.rstrip() for line in Text(cell).wrap(errors, width, overflow="fold")]
    gaps = (" " * (width - cell_len(line)) for line in lines)
    return [gap + line if to_right else line + gap for line, gap in zip(lines, gaps, strict=True)]


def _joined(cells: Sequence[Sequence[str]], widths: Sequence[int]) -> str:
    if (height := max(map(len, cells))) > 1:
        cells = [[*cell, *[" " * w] * (height - len(cell))] for cell, w in zip(cells, widths, strict=True)]
    return "\n".join(_GAP.join(line).rstrip() for line in zip(*cells, strict=True))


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
