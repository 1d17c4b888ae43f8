"""A suite as a spreadsheet saves it: a header that has a `kernel` column, then one shape a row."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from tiletune.autotune.suites.entry import blaming
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import as_typed

DELIMITERS = ",;\t"
MAX_TITLE_LINES = 100
MAX_COLUMNS = 256
_LIST = re.compile(r"\d+(?:(?:\s*[,;]\s*|\s+)\d+)+")
# Data frames write a column of integers that has gaps as 768.0. Three zeros may be a thousand.
_WHOLE = re.compile(r"(\d+)\.00?")
_SCIENTIFIC = re.compile(r"(\d)\.(\d{1,18})[eE]\+?(\d\d?)")


def rows(text: str, source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    lines = io.StringIO(text)
    header_line, delimiter, header = _find_header(lines, source)
    with blaming(f"{source} line {header_line}"):
        _check_header(header)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    while True:
        place = f"{source} line {header_line + reader.line_num + 1}"
        with blaming(place):
            cells = _next_cells(reader)
            if cells is None:
                return
            row = {} if cells == header else _row(header, cells)
        if row:
            yield place, row


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    try:
        cells = next(reader, None)
    except csv.Error as error:
        raise InputError(f"not CSV: {error}") from None
    return None if cells is None else [cell.strip() for cell in cells]


def _find_header(lines: Iterator[str], source: str) -> tuple[int, str, list[str]]:
    """The header also says which delimiter the file uses: the one that sets `kernel` apart."""
    for number, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES), 1):
        for delimiter in DELIMITERS:
            with blaming(f"{source} line {number}"):
                cells = _next_cells(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) or []
            if len(cells) > 1 and "kernel" in map(str.lower, cells):
                return number, delimiter, cells
    raise InputError(
        f"{source} has no header: one of its first {MAX_TITLE_LINES} lines must name the columns, "
        "`kernel` among them, with commas, semicolons or tabs between"
    )


def _check_header(header: list[str]) -> None:
    names = [name for name in header if name]
    if len(names) > MAX_COLUMNS:
        raise InputError(f"there are {len(names)} columns; the limit is {MAX_COLUMNS}")
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"there are two columns named {name[:80]!r}")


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
