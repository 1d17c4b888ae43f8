"""Reading a suite, and writing one."""

import importlib.resources
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tiletune.autotune.suites import json_lines, spreadsheet, tunableop
from tiletune.autotune.suites.entry import Entry, blaming
from tiletune.autotune.suites.files import read_text
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.errors import InputError, unknown
from tiletune.autotune.values.fields import Field

__all__ = ["Entry", "builtin_suites", "parse_suite", "read_suite", "to_json_lines"]

_BUILTIN = importlib.resources.files("tiletune.autotune.suites") / "builtin"
_NAME = Field("name", "str")
_JOINERS = dict.fromkeys((0x200C, 0x200D))  # in emoji and in Persian or Indic words; not `isprintable`


def builtin_suites() -> list[str]:
    return sorted(f.name.removesuffix(".jsonl") for f in _BUILTIN.iterdir() if f.name.endswith(".jsonl"))


def read_suite(name_or_path: str | Path, all_lengths: bool = False) -> list[Entry]:
    """Every row, those of built-in kernels checked. `Entry.shape` checks the others once they are loaded.

    Of a GEMM that a TunableOp list has at many lengths, only a spread is kept unless `all_lengths` is set.
    """
    source, path = str(name_or_path), Path(name_or_path)
    if source in builtin_suites():
        rows = json_lines.rows((_BUILTIN / f"{source}.jsonl").read_text("utf-8"), f"suite {source}")
        return _entries(rows, path)
    if source.isidentifier() and len(source) < 80 and not path.exists():
        raise unknown("suite or file", source, builtin_suites())
    return parse_suite(read_text(path, "suite"), path, all_lengths)


def parse_suite(text: str, path: Path, all_lengths: bool = False) -> list[Entry]:
    """`read_suite` for a file that has been read."""
    return _entries(_rows(text, path, all_lengths), path)


def _entries(rows: Iterable[tuple[str, dict[str, Any]]], path: Path) -> list[Entry]:
    entries: list[Entry] = []
    for place, row in rows:
        with blaming(place):
            entries.append(_checked(_entry(row, place, path.parent)))
    if not entries:
        raise InputError(f"{path} holds no shapes")
    return entries


def to_json_lines(entries: Iterable[Entry]) -> str:
    return "".join(json.dumps(entry.to_json()) + "\n" for entry in entries)


def _rows(text: str, path: Path, all_lengths: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    if tunableop.recognises(text):
        return tunableop.rows(text, str(path), all_lengths)
    if text.lstrip()[:1] in ("{", "") or path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return json_lines.rows(text, str(path))
    return spreadsheet.rows(text, str(path))


def _entry(row: dict[str, Any], place: str, folder: Path) -> Entry:
    fields = dict(row)
    kernel, name = _take(fields, "kernel"), _take(fields, "name")
    if not isinstance(kernel, str) or not kernel.strip():
        raise InputError("the row names no kernel")
    file, _, function = kernel.strip().rpartition(":")
    kernel = f"{folder.absolute() / file}:{function}" if file.endswith(".py") else kernel.strip()
    label = None if name is None else _NAME.parse(" ".join(str(name).translate(_JOINERS).split()))
    return Entry(kernel, fields, label or None, place)


def _take(fields: dict[str, Any], key: str) -> Any:
    values = [fields.pop(given) for given in list(fields) if given.lower() == key]
    if len(values) > 1:
        raise InputError(f"{key} is given twice")
    return values[0] if values else None


def _checked(entry: Entry) -> Entry:
    schema = builtin_schemas().get(entry.kernel.lower())
    if schema is None:
        return entry
    entry = entry.typed(schema)
    schema.parse(entry.fields)
    return replace(entry, kernel=schema.name)
