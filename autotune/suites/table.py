"""CSV as people save it: with any usual separator, title lines, empty rows or a repeated header."""

import csv
import io
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tiletune.autotune.values.errors import InputError

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 100
MAX_COLUMNS = 256


class Row(NamedTuple):
    place: str
    cells: list[str]


class Table(NamedTuple):
    header: list[str]
    separator: str
    rows: Iterator[Row]


def read_table(text: str, source: str, column: str) -> Table:
    """The header is the first line that has `column`, and the separator the one that sets it apart.

    A heading written as words, `head dim`, comes back as `head_dim`.
    """
    lines = io.StringIO(text)
    for number, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES), 1):
        for separator in SEPARATORS:
            for place, header in _rows(iter([line]), separator, source, number):
                if len(header) > 1 and column in _folded(header):
                    names, header = _folded(header), ["_".join(name.split()) for name in header]
                    _check_header(header, place)
                    below = _rows(lines, separator, source, number + 1)
                    return Table(header, separator, (row for row in below if _folded(row.cells) != names))
    raise InputError(
        f"{source} has no header: one of its first {MAX_TITLE_LINES} lines must name the columns, "
        f"`{column}` among them, with commas, semicolons or tabs between"
    )


def _rows(lines: Iterator[str], separator: str, source: str, first_line: int) -> Iterator[Row]:
    """Leaves out those that are empty, or a rule of dashes."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = first_line
    try:
        for cells in reader:
            if "".join(cells).strip("- \t"):
                yield Row(f"{source} line {line}", [cell.strip() for cell in cells])
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"{source} line {line}: not CSV: {error}") from None


def _folded(cells: list[str]) -> list[str]:
    return [cell.lower() for cell in cells]


def _check_header(header: list[str], place: str) -> None:
    names = [name for name in header if name]
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{place}: there are {len(names)} columns; the limit is {MAX_COLUMNS}")
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{place}: there are two columns named {name[:80]!r}")
