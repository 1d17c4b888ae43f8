"""The text of a user's file, within limits."""

import io
from pathlib import Path

from tiletune.autotune.values.errors import InputError

MAX_BYTES = 8 * 2**20
MAX_LINES = 100_000


def read_text(path: Path, what: str) -> str:
    """Every kind of line end comes back as a newline."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is too large: the limit for a {what} is {MAX_BYTES // 2**20} MiB")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f'{path} line {line}: not UTF-8 text; save the {what} as UTF-8 (in a spreadsheet, "CSV UTF-8")'
        ) from None
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} is too long: the limit for a {what} is {MAX_LINES} lines")
    return text
