"""Reads a recorded space: CSV, plain or gzipped, with a column for each knob and then `ms`."""

import logging
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tiletune.autotune.suites.files import read_text
from tiletune.autotune.suites.table import Table, read_table
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Config

MAX_ROWS = 500_000
_FAILED = {"", "-", "inf", "infinity", "nan", "na", "n/a", "#n/a", "none", "null"}
_WORDS = {"true": True, "false": False, "none": None, "": None}
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_THOUSANDS = {mark: re.compile(rf"[1-9]\d{{0,2}}([{mark}]\d{{3}})+") for mark in ".,"}
_log = logging.getLogger("tiletune")


class _Row(NamedTuple):
    place: str
    cells: dict[str, str]
    ms: float | None


def read_space(path: Path) -> dict[Config, float | None]:
    """Each configuration's latency, or None where it failed. Repeated rows give their median."""
    table = read_table(read_text(path, "recorded space", MAX_ROWS), str(path), "ms")
    header = [name.lower() for name in table.header]
    if len(set(header) - {""}) < len(set(table.header) - {""}):
        raise InputError(f"{path} has two columns whose names differ only in their case")
    rows = list(_rows(table, header))
    if not any(row.ms for row in rows):
        raise InputError(f"{path} has no row with a time in its ms column")
    if _holds_units(rows[0], rows[1:]):
        _log.warning("%s: left out, as a row of units", rows.pop(0).place)
    grouping = _grouping_mark(rows)
    # Columns after `ms` are remarks, unless it takes them to tell the rows apart.
    knobs = [name for name in header[: header.index("ms")] if name]
    if not knobs or len({tuple(row.cells[knob] for knob in knobs) for row in rows}) < len(rows):
        knobs = [name for name in header if name not in ("", "ms")]
    texts = {row.cells[knob] for row in rows for knob in knobs}
    values = {text: _value(text, table.separator, grouping) for text in texts}
    times: dict[Config, list[float]] = defaultdict(list)
    for _, cells, ms in rows:
        times[Config((knob, values[cells[knob]]) for knob in knobs)] += [ms] if ms else []
    return {config: statistics.median(seen) if seen else None for config, seen in times.items()}


def _rows(table: Table, header: list[str]) -> Iterator[_Row]:
    for place, cells in table.rows:
        if cells[0].startswith("#"):
            continue
        try:
            if len(cells) < header.index("ms") or any(cells[len(header) :]):
                raise ValueError(f"there are {len(cells)} cells, but {len(header)} columns")
            row = defaultdict(str, zip(header, cells, strict=False))
            yield _Row(place, row, _latency(row["ms"], table.separator))
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None


def _holds_units(first: _Row, others: list[_Row]) -> bool:
    """It has no time and no digit, but words above a column of whole numbers."""
    if first.ms or any(character.isdigit() for cell in first.cells.values() for character in cell):
        return False
    worded = [name for name, cell in first.cells.items() if name != "ms" and cell.lower() not in _WORDS]
    return any(all(row.cells[name].isdigit() for row in others) for name in worded)


def _grouping_mark(rows: list[_Row]) -> str | None:
    """The one of point and comma that the times do not use for decimals, where they show it."""
    marked = {mark: [row for row in rows if row.ms and mark in row.cells["ms"]] for mark in ".,"}
    for mark, other in (".,", ",."):
        doubtful = next((row for row in marked[mark] if _THOUSANDS[mark].fullmatch(row.cells["ms"])), None)
        if doubtful and marked[other]:
            one, another = doubtful.cells["ms"][:80], marked[other][0].cells["ms"][:80]
            raise InputError(
                f"{doubtful.place}: ms is {one}, but another is {another}: "
                "write times with one decimal mark, and without thousands separators"
            )
    unused = [mark for mark, using in marked.items() if not using]
    return unused[0] if len(unused) == 1 else None


def _number(text: str, delimiter: str) -> float:
    """A spreadsheet that keeps the comma for decimals puts something else between the cells."""
    if delimiter == "," and _GROUPED.fullmatch(text):
        raise ValueError(text)
    return float(text.replace(",", "."))


def _latency(text: str, delimiter: str) -> float | None:
    if text.lower() in _FAILED:
        return None
    try:
        if 0 < (ms := _number(text, delimiter)) < math.inf:
            return ms
    except ValueError:
        pass
    raise ValueError(
        f"ms must be a positive number such as 1234.5, or empty for a failure, not {text[:80]!r}"
    )


def _value(text: str, delimiter: str, grouping: str | None) -> Any:
    if grouping and _THOUSANDS[grouping].fullmatch(text):
        text = text.replace(grouping, "")
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        number = _number(text, delimiter)
    except ValueError:
        return text
    return int(number) if number.is_integer() else number if math.isfinite(number) else text
