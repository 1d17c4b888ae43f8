"""Reads a recorded space: CSV, plain or gzipped, with a column for each knob and then `ms`."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiletune.autotune.suites.files import read_text
from tiletune.autotune.suites.table import Table, read_table
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Config

MAX_ROWS = 500_000
_FAILED = {"", "-", "inf", "infinity", "nan", "na", "n/a", "#n/a", "none", "null"}
_WORDS = {"true": True, "false": False, "none": None, "": None}
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def read_space(path: Path) -> dict[Config, float | None]:
    """Each configuration's latency, or None where it failed. Repeated rows give their median."""
    table = read_table(read_text(path, "recorded space", MAX_ROWS), str(path), "ms")
    header, delimiter = [name.lower() for name in table.header], table.separator
    if len(set(header) - {""}) < len(set(table.header) - {""}):
        raise InputError(f"{path} has two columns whose names differ only in their case")
    rows = list(_rows(table, header))
    if not any(ms for _, ms in rows):
        raise InputError(f"{path} has no row with a time in its ms column")
    # Columns after `ms` are remarks, unless it takes them to tell the rows apart.
    knobs = [name for name in header[: header.index("ms")] if name]
    if not knobs or len({tuple(cells[knob] for knob in knobs) for cells, _ in rows}) < len(rows):
        knobs = [name for name in header if name not in ("", "ms")]
    values = {text: _value(text, delimiter) for text in {cells[knob] for cells, _ in rows for knob in knobs}}
    times: dict[Config, list[float]] = defaultdict(list)
    for cells, ms in rows:
        times[Config((knob, values[cells[knob]]) for knob in knobs)] += [ms] if ms else []
    return {config: statistics.median(seen) if seen else None for config, seen in times.items()}


def _rows(table: Table, header: list[str]) -> Iterator[tuple[dict[str, str], float | None]]:
    for place, cells in table.rows:
        if cells[0].startswith("#"):
            continue
        try:
            if len(cells) < header.index("ms") or any(cells[len(header) :]):
                raise ValueError(f"there are {len(cells)} cells, but {len(header)} columns")
            row = defaultdict(str, zip(header, cells, strict=False))
            yield row, _latency(row["ms"], table.separator)
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None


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


def _value(text: str, delimiter: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        number = _number(text, delimiter)
    except ValueError:
        return text
    return int(number) if number.is_integer() else number if math.isfinite(number) else text
