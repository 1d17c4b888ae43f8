"""A Triton release as a user names it: 3.6 stands for 3.6.0, and a build's +suffix does not count."""

import re

from tiletune.autotune.values.errors import InputError

_VERSION = re.compile(r"[0-9]+(\.[0-9a-z]+)*(\+\S+)?")
TESTED_TRITONS = ("3.6", "3.7", "3.8", "3.9")


def check_release(wanted: str | None) -> None:
    """Text that no version can match would make every answer stale, or keep a run queued for ever."""
    if wanted and not _VERSION.fullmatch(wanted):
        raise InputError(f"triton must be a version such as 3.6 or 3.6.0, not {wanted!r}")


def is_release(version: str, wanted: str) -> bool:
    return f"{version.partition('+')[0]}.".startswith(f"{wanted.partition('+')[0]}.")


def is_tested_triton(version: str) -> bool:
    """Whether the code that leans on Triton's private parts has been tested on this release."""
    return any(is_release(version, tested) for tested in TESTED_TRITONS)
