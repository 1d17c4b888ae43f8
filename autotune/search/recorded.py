"""Reads a recorded space: CSV, plain or gzipped, with a column for each knob and then `ms`."""

import csv
import gzip
import io
import math
import re
import statistics
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Config

MAX_BYTES = 32 * 2**20
MAX_ROWS = 500_000
MAX_COLUMNS = 64
MAX_TITLE_LINES = 100
_GZIP = b"\x1f\x8b"
_FAILED = {"", "-", "inf", "infinity", "nan", "na", "n/a", "#n/a", "none", "null"}
_WORDS = {"true": True, "false": False, "none": None, "": None}
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def read_space(path: Path) -> dict[Config, float | None]:
    """Each configuration's latency, or None where it failed. Repeated rows give their median."""
    lines = io.StringIO(_text(path), newline=None)
    header, delimiter, start = _header(lines, path)
    rows = list(_rows(lines, header, delimiter, path, start))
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


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file).read(
                MAX_BYTES + 1
            )
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is too large: the limit is {MAX_BYTES // 2**20} MiB, unpacked")
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _header(lines: io.StringIO, path: Path) -> tuple[list[str], str, int]:
    """The columns' names in lower case, the delimiter that sets `ms` apart, and the header's line."""
    for number in range(1, MAX_TITLE_LINES + 1):
        line = lines.readline()[: csv.field_size_limit()]
        for delimiter in ",;\t|":
            header = _lowered(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            names = [name for name in header if name]
            if "ms" not in names or len(names) < 2:
                continue
            if len(names) > MAX_COLUMNS:
                raise InputError(f"{path} has {len(names)} columns; the limit is {MAX_COLUMNS}")
            if twice := [name for name in names if names.count(name) > 1]:
                raise InputError(f"{path} has two columns named {twice[0][:80]!r}")
            return header, delimiter, number
    raise InputError(f"{path} has no header: it needs a column for each knob, then one named ms")


def _lowered(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _rows(
    lines: io.StringIO, header: list[str], delimiter: str, path: Path, start: int
) -> Iterator[tuple[dict[str, str], float | None]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if reader.line_num > MAX_ROWS:
                raise ValueError(f"the limit is {MAX_ROWS} rows")
            if not "".join(cells).strip("- \t") or cells[0].startswith("#") or _lowered(cells) == header:
                continue
            if len(cells) < header.index("ms") or any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(f"there are {len(cells)} cells, but {len(header)} columns")
            row = defaultdict(str, zip(header, map(str.strip, cells), strict=False))
            yield row, _latency(row["ms"], delimiter)
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path} line {start + reader.line_num}: {error}") from None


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
