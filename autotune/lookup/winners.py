"""The one place that answers look-ups, for the command line, the service and running programs."""

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from tiletune.autotune.lookup import shipped
from tiletune.autotune.lookup.index import EvidenceIndex, KernelWinners
from tiletune.autotune.lookup.matching import Finding, Freshness, Matcher
from tiletune.autotune.lookup.query import Query
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.errors import InputError, unknown
from tiletune.autotune.values.evidence import ShapeEvidence
from tiletune.autotune.values.records import INTERPRETER
from tiletune.autotune.values.releases import check_release
from tiletune.autotune.values.schema import Schema

if TYPE_CHECKING:
    from tiletune.autotune.store.revisions import Position
    from tiletune.autotune.store.store import Store


class AmbiguousDeviceError(InputError):
    """No device was named, and several have records."""

    def __init__(self, kernel: str, choices: list[str]) -> None:
        super().__init__(f"{kernel} has records on several devices; name one of: {', '.join(choices)}")
        self.choices = choices


class KernelOnDevice(NamedTuple):
    """All that one look-up reads: a kernel's evidence on a device, by their names."""

    kernel: str
    device: str


class WinnerLookup:
    """A store's winners in memory, and the shipped ones. Thread-safe.

    A kernel's evidence on a device is read when it is first asked for, and its changes after a `refresh`.
    """

    def __init__(self, store: "Store | None" = None, *, index: EvidenceIndex | None = None) -> None:
        self._store = store
        self._index = index or EvidenceIndex()
        self._ships = shipped.is_wanted()
        self._lock = threading.Lock()
        self._refreshing = threading.Lock()
        self._tuned: set[tuple[str, str]] = set()
        self._read_to: dict[KernelOnDevice, int] = {}
        self._reading: dict[KernelOnDevice, threading.Lock] = {}
        self.position: Position | None = None
        self.refresh()

    def refresh(self, store: "Store | None" = None) -> bool:
        """Says whether anything has changed. `store` is the same database, opened again."""
        store = store or self._store
        if store is None or store.follow(self.position).position == self.position:
            return False
        with self._refreshing:
            since, position = store.follow(self.position)
            if position == self.position:
                return True
            kernels, devices, tuned = store.kernels(), store.devices(), store.tuned()
            with self._lock:
                if not since:
                    self._index, self._read_to = EvidenceIndex(), {}
                self._index.update(kernels, devices, ())
                self._tuned, self.position = tuned, position
        return True

    def load(self, store: "Store", scopes: Iterable[KernelOnDevice] | None) -> None:
        """Brings these scopes, or all, up to the last `refresh`. One that is slow holds up no other."""
        for scope in itertools.starmap(KernelOnDevice, sorted(self._tuned)) if scopes is None else scopes:
            if scope in self._tuned:
                with self._reading.setdefault(scope, threading.Lock()):
                    self._catch_up(store, scope)

    def _catch_up(self, store: "Store", scope: KernelOnDevice) -> None:
        with self._lock:
            index, read_to, position = self._index, self._read_to, self.position
        if position and read_to.get(scope) != position.revision:
            shapes = store.evidence(scope.kernel, read_to.get(scope, 0), scope.device)
            with self._lock:
                index.update({}, (), shapes)
                read_to[scope] = position.revision

    @contextmanager
    def _holding(self, *scopes: KernelOnDevice) -> Iterator[None]:
        """The lock, with these scopes read."""
        while True:
            index = self._index
            if self._store:
                self.load(self._store, scopes)
            with self._lock:
                if index is self._index:  # else the database was replaced meanwhile
                    yield
                    return

    def schemas(self) -> dict[str, Schema]:
        return {name: kernel.schema for name, kernel in self._index.kernels.items()} | builtin_schemas()

    def schema(self, kernel: str, version: str | None = None) -> Schema:
        """That of the latest version, unless another's is asked for and is on record."""
        if kernel in builtin_schemas():
            return builtin_schemas()[kernel]
        if stored := self._index.kernels.get(kernel):
            return stored.earlier.get(version or "", stored.schema)
        raise unknown("kernel", kernel, self.schemas())

    def versions(self, kernel: str) -> dict[str, Schema]:
        """The one seen last comes last."""
        stored = self._index.kernels.get(kernel)
        return stored.versions if stored else {}

    def devices(self, kernel: str) -> list[str]:
        """The devices that have records of a kernel."""
        with self._lock:
            stored = (device for name, device in self._tuned if name == kernel)
            return sorted({*stored, *self._index.winners.get(kernel, ())})

    def shipped_devices(self, kernel: str) -> list[str]:
        return sorted(self._shipped(kernel))

    def find(
        self,
        kernel: str,
        raw_fields: Mapping[str, Any],
        device: str | None = None,
        triton: str | None = None,
        version: str | None = None,
    ) -> Finding:
        """By default, for the only device that has records of the kernel, and the version seen last."""
        schema = self.schema(kernel, version)
        shape = schema.parse(raw_fields)
        check_release(triton)
        if not device:
            choices = self.devices(kernel)
            if len(choices) > 1:
                raise AmbiguousDeviceError(kernel, choices)
            if not choices:
                return Finding()
            device = choices[0]
        with self._holding(KernelOnDevice(kernel, device)):
            stored = self._index.kernels.get(kernel)
            meant = version or (stored.version if stored else None)
            now = Freshness(lambda: meant, self._index.environments.get(device), triton or None)
            return self._matcher(schema, device, now).by_shape(shape)

    def find_for_call(self, query: Query, *, exact_only: bool = False) -> Finding:
        """For a running kernel, which knows its own schema, version and environment."""
        with self._holding(KernelOnDevice(query.schema.name, query.device)):
            now = Freshness(query.version, query.environment)
            matcher = self._matcher(query.schema, query.device, now, exact_only)
            if query.shape is None:
                return matcher.by_signature(query.signature or "")
            return matcher.by_shape(query.shape)

    def evidence(self, kernel: str | None = None, device: str | None = None) -> list[ShapeEvidence]:
        """By kernel, then by device. Never of shipped winners."""
        scopes = (KernelOnDevice(k, d) for k, d in self._tuned if kernel in (None, k) and device in (None, d))
        with self._holding(*scopes):
            return [
                evidence
                for name, by_device in sorted(self._index.winners.items())
                for device_name, winners in sorted(by_device.items())
                if kernel in (None, name) and device in (None, device_name)
                for evidence in winners.shapes.values()
            ]

    def _shipped(self, kernel: str) -> Mapping[str, KernelWinners]:
        """By device. They are read only for a kernel that may have some."""
        return shipped.load().winners.get(kernel, {}) if self._ships and kernel in builtin_schemas() else {}

    def _matcher(self, schema: Schema, device: str, now: Freshness, exact_only: bool = False) -> Matcher:
        def shipped_winners() -> KernelWinners | None:
            return None if device == INTERPRETER else self._shipped(schema.name).get(device)

        return Matcher(schema, now, self._index.of(schema.name, device), shipped_winners, exact_only)
