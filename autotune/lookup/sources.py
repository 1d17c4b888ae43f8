"""Where winners are read from: a database, an export, or a service. Libraries load only when needed."""

import contextlib
import json
import os
import time
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import platformdirs

from tiletune.autotune.lookup.index import EvidenceIndex
from tiletune.autotune.lookup.winners import KernelOnDevice, WinnerLookup
from tiletune.autotune.values.errors import StoreError, TiletuneError
from tiletune.autotune.values.stored import Snapshot
from tiletune.autotune.values.tokens import authorization

if TYPE_CHECKING:
    from tiletune.autotune.store.store import Store

_TRANSFER_S = 10.0


class NoDatabaseError(StoreError):
    """The database or export that was named has not been made yet."""


class Source(Protocol):
    def stamp(self) -> Hashable:
        """Cheap, and different once there is reason to read again."""

    def read(self, wait_s: float, scopes: Collection[KernelOnDevice] | None = None) -> WinnerLookup:
        """Every kernel's schema, and the evidence of `scopes`, or of all where it is None.

        Raises a TiletuneError. No connection stays open.
        """

    def devices(self, kernel: str, wait_s: float) -> list[str]:
        """Those with records of a kernel, read or not. Ask it after `read`."""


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
        self._export_stamp: Hashable = None

    def stamp(self) -> Hashable:
        return _stat(self._path), _stat(Path(f"{self._path}-wal"))

    def read(self, wait_s: float, scopes: Collection[KernelOnDevice] | None = None) -> WinnerLookup:
        try:
            return self._read(wait_s, scopes)
        except (FileNotFoundError, NoDatabaseError):
            if self._optional:
                return WinnerLookup()
            raise NoDatabaseError(f"there is no database at {self._path}") from None
        except OSError as error:
            raise StoreError(f"cannot read the database {self._path}: {error.strerror}") from None

    def devices(self, kernel: str, wait_s: float) -> list[str]:
        return self._lookup.devices(kernel)

    def _read(self, wait_s: float, scopes: Collection[KernelOnDevice] | None) -> WinnerLookup:
        self._path.stat()  # where there is no database, no SQL library need be imported
        from tiletune.autotune.store.location import is_export

        if not is_export(self._path):
            self._export_stamp = None
            with _opened(self._path, wait_s) as store:
                self._lookup.refresh(store)
                self._lookup.load(store, scopes)
        elif (stamp := self.stamp()) != self._export_stamp:
            index = EvidenceIndex()
            _add_export(index, self._path.read_bytes(), str(self._path))
            self._lookup, self._export_stamp = WinnerLookup(index=index), stamp
        return self._lookup


class Server:
    """PostgreSQL. Its stamp never changes: a running model must not wait on the network for news."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._lookup = WinnerLookup()

    def stamp(self) -> Hashable:
        return None

    def read(self, wait_s: float, scopes: Collection[KernelOnDevice] | None = None) -> WinnerLookup:
        with _opened(self._url, wait_s) as store:
            self._lookup.refresh(store)
            self._lookup.load(store, scopes)
        return self._lookup

    def devices(self, kernel: str, wait_s: float) -> list[str]:
        return self._lookup.devices(kernel)


class Service:
    """A `tiletune serve`. Each scope is asked for once."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._name = "the service at " + url.rpartition("@")[2]
        self._index = EvidenceIndex()
        self._lookup = WinnerLookup(index=self._index)
        self._read: set[KernelOnDevice] = set()

    def stamp(self) -> Hashable:
        return None

    def read(self, wait_s: float, scopes: Collection[KernelOnDevice] | None = None) -> WinnerLookup:
        if not scopes:
            query = {} if scopes is None else {"studies": "false"}
            _add_export(self._index, self._download("/v1/winners", query, wait_s), self._name)
        for scope in set(scopes or ()) - self._read:
            _add_export(self._index, self._download("/v1/winners", scope._asdict(), wait_s), self._name)
            self._read.add(scope)
        return self._lookup

    def devices(self, kernel: str, wait_s: float) -> list[str]:
        body = self._download("/v1/kernels", {}, wait_s)
        with _reading(self._name):
            kernels = {each["name"]: each for each in json.loads(body)["items"]}
        return kernels.get(kernel, {}).get("devices", [])

    def snapshot(self, wait_s: float, scope: KernelOnDevice) -> Snapshot:
        """The winners with their trials."""
        from tiletune.autotune.exchange.document import from_document

        body = self._download("/v1/winners", scope._asdict(), wait_s)
        with _reading(self._name):
            return from_document(json.loads(body))

    def _download(self, path: str, query: dict[str, str], wait_s: float) -> bytes:
        import httpx

        body = bytearray()
        try:
            with httpx.Client(base_url=self._url, headers=authorization()) as client:
                # A service that is down costs only the short wait; one that is up may have much to send.
                client.send(client.build_request("GET", "/healthz", timeout=wait_s), stream=True).close()
                patience_s = max(wait_s, _TRANSFER_S)
                deadline = time.monotonic() + patience_s
                with client.stream("GET", path, params=query, timeout=patience_s) as response:
                    if (status := response.status_code) != httpx.codes.OK:
                        advice = ": set TILETUNE_TOKEN to its token" * (status == httpx.codes.UNAUTHORIZED)
                        raise StoreError(f"{self._name} answered {status} {response.reason_phrase}{advice}")
                    for chunk in response.iter_bytes():
                        body += chunk
                        if time.monotonic() > deadline:  # httpx limits each wait, not their sum
                            raise httpx.ReadTimeout("timed out")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise StoreError(f"cannot reach {self._name}: {error}") from None
        return bytes(body)


def _opened(database: str | Path, wait_s: float) -> "Store":
    from tiletune.autotune.store.location import MissingStoreError
    from tiletune.autotune.store.store import Store

    try:
        return Store.open(database, read_only=True, wait_s=wait_s)
    except MissingStoreError as error:
        raise NoDatabaseError(str(error)) from None


def _add_export(index: EvidenceIndex, data: bytes, name: str) -> None:
    from tiletune.autotune.exchange.winners_file import load_winners

    with _reading(name):
        index.update(*load_winners(json.loads(data)))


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
