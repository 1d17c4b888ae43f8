"""The text of a user's file, within limits."""

import gzip
import io
import zlib
from pathlib import Path

from tiletune.autotune.values.errors import InputError

MAX_BYTES = 32 * 2**20
MAX_LINES = 100_000


def read_text(path: Path, what: str, max_lines: int = MAX_LINES) -> str:
    """A `.gz` is unpacked. Every kind of line end comes back as a newline."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"cannot read the {what} {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is too large: the limit for a {what} is {MAX_BYTES // 2**20} MiB")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f'{path} line {line}: not UTF-8 text; save the {what} as UTF-8 (in a spreadsheet, "CSV UTF-8")'
        ) from None
    if text.count("\n") > max_lines:
        raise InputError(f"{path} is too long: the limit for a {what} is {max_lines} lines")
    return text
