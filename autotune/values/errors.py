"""Errors that reach a user as one message, with no traceback."""

import difflib
from collections.abc import Iterable


class TiletuneError(Exception):
    """Something the user can mend. The command line prints it and exits with status 2."""


class InputError(TiletuneError, ValueError):
    """A bad argument, shape, configuration or file."""


class UnknownNameError(InputError):
    """A kernel, field, knob or suite that does not exist."""


class KernelError(TiletuneError):
    """A kernel's file, `inputs` or `reference` failed: no configuration is to blame."""


class NothingPassedError(TiletuneError):
    """A call would run a configuration that is on record as wrong or crashed, and no other has passed."""


class StoreError(TiletuneError):
    """The database cannot be opened, read or written."""


def unknown(what: str, name: str, known: Iterable[str]) -> UnknownNameError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    names = sorted(known)
    shown = name[:80]
    close = difflib.get_close_matches(shown.lower(), names, n=1, cutoff=0.4)
    hint = f"; did you mean {close[0]!r}?" if close else ""
    return UnknownNameError(f"unknown {what} {shown!r}{hint} (known: {', '.join(names) or 'none'})")


class QueueFullError(TiletuneError):
    """Too many runs are waiting."""


class RunConflictError(TiletuneError):
    """What was asked cannot be squared with a run that exists."""
