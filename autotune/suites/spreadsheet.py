"""A suite as a spreadsheet saves it: a header that has a `kernel` column, then one shape a row."""

import re
from collections.abc import Iterator
from typing import Any

from tiletune.autotune.suites.entry import blaming
from tiletune.autotune.suites.table import read_table
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import as_typed

_LIST = re.compile(r"\d+(?:(?:\s*[,;]\s*|\s+)\d+)+")
# Data frames write a column of integers that has gaps as 768.0. Three zeros may be a thousand.
_WHOLE = re.compile(r"(\d+)\.00?")
_SCIENTIFIC = re.compile(r"(\d)\.(\d{1,18})[eE]\+?(\d\d?)")


def rows(text: str, source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    table = read_table(text, source, "kernel")
    for place, cells in table.rows:
        with blaming(place):
            row = _row(table.header, cells)
        yield place, row


def _row(header: list[str], cells: list[str]) -> dict[str, Any]:
    row = {}
    for number, cell in enumerate(cells):
        if not cell:
            continue
        column = header[number] if number < len(header) else ""
        if not column:
            raise InputError(
                f"column {number + 1} holds {cell[:80]!r} but has no heading "
                '(a list with commas needs quotes around it: "167,183")'
            )
        row[column] = cell if column.lower() in ("kernel", "name") else _value(column, cell)
    return row


def _value(column: str, cell: str) -> str:
    """The cell as it would be typed on the command line."""
    if whole := _WHOLE.fullmatch(cell):
        return whole[1]
    # Only with every digit shown: a spreadsheet saves 268435456 as 2.68E+08.
    if (scientific := _SCIENTIFIC.fullmatch(cell)) and len(scientific[2]) == int(scientific[3]):
        return scientific[1] + scientific[2]
    if not _LIST.fullmatch(cell):
        return cell
    items = re.findall(r"\d+", as_typed(column, cell))
    if any(len(item) > 1 and item.startswith("0") for item in items):
        raise InputError(f"{column} is {cell[:80]!r}: write numbers without thousands separators")
    return ",".join(items)
