"""Finds winners for calls in a running program. A source that fails costs one warning, never the call."""

import os
import threading
import time
import warnings
from collections.abc import Hashable
from pathlib import Path

from tiletune.autotune.lookup import memo, shipped, sources
from tiletune.autotune.lookup.matching import Finding
from tiletune.autotune.lookup.query import Query
from tiletune.autotune.lookup.recording import Recorder, RecordingError, suite_row
from tiletune.autotune.lookup.winners import KernelOnDevice, WinnerLookup
from tiletune.autotune.values.errors import InputError

CALL_WAIT_S = 2.0
PRELOAD_WAIT_S = 30.0
# While a sweep writes, the file changes all the time; a model must not spend its own on reading it.
REREAD_PAUSE_S = 1.0
_REREAD_WAIT_S = 0.1  # a process that closes the file locks it for a moment
_SETTINGS = (
    "TILETUNE_URL",
    "TILETUNE_TOKEN",
    "TILETUNE_DB",
    "TILETUNE_SHIPPED",
    "TILETUNE_MATCH",
    "TILETUNE_RECORD",
    "XDG_DATA_HOME",
)


def _exact_only() -> bool:
    mode = os.environ.get("TILETUNE_MATCH", "").strip().lower()
    if mode not in ("", "exact", "nearest"):
        raise InputError(f"TILETUNE_MATCH must be exact or nearest, not {mode[:80]!r}")
    return mode == "exact"


class Resolver:
    """One process's view of the winners. It keeps no connection open, so it survives a fork."""

    def __init__(self) -> None:
        self._lookup = WinnerLookup()
        self._settings: Hashable = None
        self._exact_only = False
        self._recorder: Recorder | None = None
        self._preloaded = False
        self._opened = False
        self._source: sources.Source | None = None
        self._stamp: Hashable = None
        self._scopes: set[KernelOnDevice] = set()
        self._has_failed = False
        self._next_read = 0.0
        self._warned: set[Hashable] = set()

    def find(self, query: Query, is_chosen: bool) -> Finding:
        self._follow_settings()
        if not self._preloaded:
            self._follow_source(KernelOnDevice(query.schema.name, query.device))
        finding = self._lookup.find_for_call(query, exact_only=self._exact_only)
        if is_chosen:
            return finding
        if self._recorder and (finding.answer is None or finding.answer.match != "exact"):
            self._record(self._recorder, query)
        if finding.unchecked:
            self._warn(
                (query.schema.name, query.version()),
                f"{query.schema.name} has changed since it was tuned, so its winners are not served. "
                f"`tiletune validate {query.schema.target}` checks its winners and brings them back",
            )
        return finding

    def preload(self, name: str | Path | None) -> None:
        self._follow_settings()
        source = sources.configured() if name is None else sources.named(name)
        lookup = source.read(PRELOAD_WAIT_S)
        if shipped.is_wanted():
            shipped.load()
        self._lookup, self._preloaded = lookup, True
        memo.forget_all()

    def read_again(self) -> None:
        self._opened = False
        memo.forget_all()

    def _follow_settings(self) -> None:
        settings = tuple(map(os.environ.get, _SETTINGS))
        if settings == self._settings:
            return
        self._exact_only = _exact_only()
        record = os.environ.get("TILETUNE_RECORD")
        self._recorder = Recorder(Path(record).expanduser().absolute()) if record else None
        if self._settings is not None:
            memo.forget_all()
        self._settings, self._opened = settings, False

    def _follow_source(self, scope: KernelOnDevice) -> None:
        """Only the kernels and devices that are called are read. A source that failed is not waited for."""
        before = self._lookup, self._lookup.position
        try:
            if not self._opened:
                self._opened, self._source, self._lookup, self._next_read = True, None, WinnerLookup(), 0.0
                self._scopes, self._has_failed = set(), False
                self._source = sources.configured()
            is_new = scope not in self._scopes
            self._scopes.add(scope)
            if self._source and is_new and not self._has_failed:
                self._read(self._source, CALL_WAIT_S)
            elif self._source and time.monotonic() >= self._next_read and self._source.stamp() != self._stamp:
                self._read(self._source, _REREAD_WAIT_S, REREAD_PAUSE_S)
        except Exception as error:  # whatever is wrong with the source, the model must go on
            self._warn(self._settings, f"{error}; going on without it")
        if before != (self._lookup, self._lookup.position):
            memo.forget_all()

    def _read(self, source: sources.Source, wait_s: float, pause_s: float = 0.0) -> None:
        self._stamp, self._has_failed = source.stamp(), True
        try:
            self._lookup, self._has_failed = source.read(wait_s, self._scopes), False
        finally:
            self._next_read = time.monotonic() + pause_s

    def _record(self, recorder: Recorder, query: Query) -> None:
        name, row = query.schema.name, suite_row(query)
        if row is None:
            self._warn(name, f"TILETUNE_RECORD leaves out {name}: it needs key=, and a file of its own")
            return
        try:
            recorder.add(row)
        except RecordingError as error:
            self._recorder = None
            self._warn(recorder.path, f"TILETUNE_RECORD: {error}; recording stops")

    def _warn(self, subject: Hashable, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn(f"tiletune: {message}", RuntimeWarning, stacklevel=2)


_resolver = Resolver()
_lock = threading.RLock()
# A child must not inherit a lock, or a half-read index, from a thread that it does not have.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def find(query: Query, is_chosen: bool = False) -> Finding:
    """Where the caller has chosen knobs, the call lacks no winner, and is neither recorded nor warned."""
    with _lock:
        return _resolver.find(query, is_chosen)


def read_again() -> None:
    """This process has stored results, which its next calls should see unless it has preloaded."""
    with _lock:
        _resolver.read_again()


def preload(source: str | Path | None = None) -> None:
    """Loads every winner now, or raises. Later calls read nothing, so all ranks of a job agree.

    `source` is a database's path or URL, an export, or a service's address. Without it TILETUNE_URL is used,
    then TILETUNE_DB, then the default database. Call it again to take up newer winners.
    """
    with _lock:
        _resolver.preload(source)
