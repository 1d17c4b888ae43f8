"""How a program hears of a vote that went badly: by a warning, or under `run --strict` by failing."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from tiletune.autotune.values.errors import TiletuneError

# Names a file that the command reads once the program has ended, which no `except` or `os._exit` can prevent.
FINDINGS_VARIABLE = "TILETUNE_STRICT_FINDINGS"
RETUNE_VARIABLE = "TILETUNE_RETUNE"


def mark_failed(findings: Sequence[str]) -> bool:
    """Says whether the run is strict, and if so makes sure that it fails."""
    if path := os.environ.get(FINDINGS_VARIABLE):
        with contextlib.suppress(OSError), Path(path).open("a", encoding="utf-8") as file:
            file.write("".join(f"{finding}\n" for finding in findings))
    return bool(path)


def report(findings: Sequence[str]) -> None:
    if findings and mark_failed(findings):
        raise TiletuneError("\n".join(findings))
    for finding in findings:
        warnings.warn(finding, RuntimeWarning, stacklevel=1)
