"""How a program's votes are made known: by warnings, and to `tiletune run --strict` and `--validate`."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path

from tiletune.autotune.values.errors import TiletuneError

# The options of `tiletune run`, as its program and that one's children get them.
STRICT_VARIABLE = "TILETUNE_RUN_STRICT"
VALIDATE_VARIABLE = "TILETUNE_RUN_VALIDATE"
RETUNE_VARIABLE = "TILETUNE_RETUNE"
# Names a file that the command reads once the program has ended, which no `except` or `os._exit` can prevent.
REPORT_VARIABLE = "TILETUNE_RUN_REPORT"


class Heading(StrEnum):
    """What starts a line of the report. All but the first are about a stored winner."""

    FAILED = "failed"
    HELD = "held"
    UNCHECKED = "unchecked"
    BROKEN = "broken"


def is_on(variable: str) -> bool:
    return os.environ.get(variable) == "1"


def tell_command(heading: Heading, text: str) -> None:
    if path := os.environ.get(REPORT_VARIABLE):
        # A process that outlives the command finds its folder gone.
        with contextlib.suppress(FileNotFoundError), Path(path).open("a", encoding="utf-8") as file:
            file.write(f"{heading}: {' '.join(text.split())}\n")


def fail_if_strict(findings: Sequence[str]) -> None:
    for finding in findings if is_on(STRICT_VARIABLE) else ():
        tell_command(Heading.FAILED, finding)


def warn_or_raise(findings: Sequence[str]) -> None:
    fail_if_strict(findings)
    if findings and is_on(STRICT_VARIABLE):
        raise TiletuneError("\n".join(findings))
    for finding in findings:
        warnings.warn(finding, RuntimeWarning, stacklevel=1)
