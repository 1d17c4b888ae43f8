"""Where winners are read from: a database, an export, or a service. Libraries load only when needed."""

import contextlib
import json
import os
import time
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Protocol

import platformdirs

from tiletune.autotune.lookup.index import EvidenceIndex
from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.values.errors import StoreError, TiletuneError
from tiletune.autotune.values.stored import Snapshot

_TRANSFER_S = 10.0


class NoDatabaseError(StoreError):
    """The database or export that was named has not been made yet."""


class Source(Protocol):
    def stamp(self) -> Hashable:
        """Cheap, and different once there is reason to read again."""

    def read(self, wait_s: float) -> WinnerLookup:
        """Raises a TiletuneError. No connection stays open."""


def configured() -> Source:
    url = os.environ.get("TILETUNE_URL")
    return Service(url) if url else named(os.environ.get("TILETUNE_DB"))


def is_service(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def named(name: str | Path | None) -> Source:
    """None is the default database, which need not exist."""
    if not name:
        return File(platformdirs.user_data_path("tiletune", appauthor=False) / "tiletune.db", optional=True)
    text = str(name)
    if is_service(text):
        return Service(text)
    if "://" not in text:
        return File(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111  (Path's raises on ~nobody)
    from tiletune.autotune.store.location import locate

    path = locate(text).path
    return File(path) if path else Server(text)


class File:
    """A SQLite database, of which only the changes are read again, or an export."""

    def __init__(self, path: Path, *, optional: bool = False) -> None:
        self._path = path
        self._optional = optional
        self._lookup = WinnerLookup()
        self._inode: int | None = None

    def stamp(self) -> Hashable:
        return _stat(self._path), _stat(Path(f"{self._path}-wal"))

    def read(self, wait_s: float) -> WinnerLookup:
        try:
            return self._read(wait_s)
        except (FileNotFoundError, NoDatabaseError):
            if self._optional:
                return WinnerLookup()
            raise NoDatabaseError(f"there is no database at {self._path}") from None
        except OSError as error:
            raise StoreError(f"cannot read the database {self._path}: {error.strerror}") from None

    def _read(self, wait_s: float) -> WinnerLookup:
        inode = self._path.stat().st_ino
        from tiletune.autotune.store.location import is_export

        if is_export(self._path):
            return _of_export(self._path.read_bytes(), str(self._path))
        self._lookup = _refreshed(
            self._lookup if inode == self._inode else WinnerLookup(), self._path, wait_s
        )
        self._inode = inode
        return self._lookup


class Server:
    """PostgreSQL. It is read once: a running model must not wait on the network again."""

    def __init__(self, url: str) -> None:
        self._url = url

    def stamp(self) -> Hashable:
        return None

    def read(self, wait_s: float) -> WinnerLookup:
        return _refreshed(WinnerLookup(), self._url, wait_s)


class Service:
    """A `tiletune serve`. It is read once, like a database server."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._name = "the service at " + url.rpartition("@")[2]

    def stamp(self) -> Hashable:
        return None

    def read(self, wait_s: float) -> WinnerLookup:
        return _of_export(self._download(wait_s), self._name)

    def snapshot(self, wait_s: float) -> Snapshot:
        """The winners with their trials."""
        from tiletune.autotune.exchange.document import from_document

        body = self._download(wait_s)
        with _reading(self._name):
            return from_document(json.loads(body))

    def _download(self, wait_s: float) -> bytes:
        import httpx

        body = bytearray()
        try:
            with httpx.Client(base_url=self._url) as client:
                # A service that is down costs only the short wait; one that is up may have much to send.
                client.send(client.build_request("GET", "/healthz", timeout=wait_s), stream=True).close()
                patience_s = max(wait_s, _TRANSFER_S)
                deadline = time.monotonic() + patience_s
                with client.stream("GET", "/v1/winners", timeout=patience_s) as response:
                    if response.status_code != httpx.codes.OK:
                        raise StoreError(
                            f"{self._name} answered {response.status_code} {response.reason_phrase}"
                        )
                    for chunk in response.iter_bytes():
                        body += chunk
                        if time.monotonic() > deadline:  # httpx limits each wait, not their sum
                            raise httpx.ReadTimeout("timed out")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise StoreError(f"cannot reach {self._name}: {error}") from None
        return bytes(body)


def _refreshed(lookup: WinnerLookup, database: str | Path, wait_s: float) -> WinnerLookup:
    from tiletune.autotune.store.location import MissingStoreError
    from tiletune.autotune.store.store import Store

    try:
        with Store.open(database, read_only=True, wait_s=wait_s) as store:
            lookup.refresh(store)
    except MissingStoreError as error:
        raise NoDatabaseError(str(error)) from None
    return lookup


def _of_export(data: bytes, name: str) -> WinnerLookup:
    from tiletune.autotune.exchange.winners_file import load_winners

    index = EvidenceIndex()
    with _reading(name):
        index.update(*load_winners(json.loads(data)))
    return WinnerLookup(index=index)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (TiletuneError, ValueError, RecursionError) as error:
        raise StoreError(f"cannot read the winners of {name}: {error}") from None


def _stat(path: Path) -> Hashable:
    try:
        status = path.stat()
    except OSError:
        return None
    # Another reader leaves an empty log beside the database, which is no change.
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status.st_size else None
