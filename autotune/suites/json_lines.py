"""A suite as JSON Lines: one object a line."""

import json
from collections.abc import Iterator
from typing import Any

from tiletune.autotune.suites.entry import blaming
from tiletune.autotune.values.errors import InputError


def rows(text: str, source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            place = f"{source} line {number}"
            with blaming(place):
                row = _object(line)
            yield place, row


def _object(line: str) -> dict[str, Any]:
    advice = "a suite has one whole JSON object on each line"
    try:
        row = json.loads(line, object_pairs_hook=_without_repeats)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(f"not JSON at column {error.colno} ({error.msg}); {advice}") from None
    except (ValueError, RecursionError):
        raise InputError("a number is too long, or lists are nested too deeply") from None
    if not isinstance(row, dict):
        raise InputError(f"not a JSON object; {advice}")
    return row


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in pairs:
        if key in row:
            raise InputError(f"{key[:80]!r} is given twice")
        row[key] = value
    return row
