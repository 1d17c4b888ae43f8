"""A Triton release as a user names it: 3.6 stands for 3.6.0, and a build's +suffix does not count."""

import re

from tiletune.autotune.values.errors import InputError

_VERSION = re.compile(r"[0-9]+(\.[0-9a-z]+)*(\+\S+)?")


def check_release(wanted: str | None) -> None:
    """Text that no version can match would make every answer stale, or keep a run queued for ever."""
    if wanted and not _VERSION.fullmatch(wanted):
        raise InputError(f"triton must be a version such as 3.6 or 3.6.0, not {wanted!r}")


def is_release(version: str, wanted: str) -> bool:
    return f"{version.partition('+')[0]}.".startswith(f"{wanted.partition('+')[0]}.")
