"""The one place that answers look-ups, for the command line, the service and running programs."""

import threading
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from tiletune.autotune.lookup import shipped
from tiletune.autotune.lookup.index import Index, Shelf
from tiletune.autotune.lookup.matching import Matcher, Present
from tiletune.autotune.lookup.query import Call
from tiletune.autotune.store.stored import Standing
from tiletune.autotune.values.answer import Answer
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.errors import InputError, unknown
from tiletune.autotune.values.records import INTERPRETER, Device, Environment, Winner
from tiletune.autotune.values.releases import check_release
from tiletune.autotune.values.schema import Schema

if TYPE_CHECKING:
    from tiletune.autotune.store.store import Store


class AmbiguousDeviceError(InputError):
    """No device was named, and several have records."""

    def __init__(self, kernel: str, choices: list[str]) -> None:
        super().__init__(f"{kernel} has records on several devices; name one of: {', '.join(choices)}")
        self.choices = choices


class Library:
    """A store's winners in memory, and the shipped ones. Thread-safe. Only `refresh` reads the store."""

    def __init__(self, store: "Store | None" = None, *, index: Index | None = None) -> None:
        self._store = store
        self._index = index or Index()
        self._ships = shipped.is_wanted()
        self._lock = threading.Lock()
        self._refreshing = threading.Lock()
        self.revision: int | None = None
        self.refresh()

    def refresh(self, store: "Store | None" = None) -> bool:
        """Reads what has changed, and says whether anything had. `store`: the same database, opened again."""
        store = store or self._store
        if store is None or store.revision() == self.revision:
            return False
        with self._refreshing:
            revision, known = store.revision(), self.revision or 0
            if revision == self.revision:
                return True
            # A revision that went back means that the database was restored or replaced.
            index, since = (self._index, known) if revision >= known else (Index(), 0)
            standings, kernels, devices = store.standings(since=since), store.kernels(), store.devices()
            with self._lock:
                index.update(kernels, devices, standings.items)
                self._index, self.revision = index, revision
        return True

    def schemas(self) -> dict[str, Schema]:
        return {name: kernel.schema for name, kernel in self._index.kernels.items()} | builtin_schemas()

    def schema(self, kernel: str) -> Schema:
        if kernel in builtin_schemas():
            return builtin_schemas()[kernel]
        if kernel in self._index.kernels:
            return self._index.kernels[kernel].schema
        raise unknown("kernel", kernel, self.schemas())

    def devices(self, kernel: str) -> list[str]:
        """The devices that have records of a kernel."""
        with self._lock:
            return sorted(self._index.shelves.get(kernel, ()))

    def shipped_devices(self, kernel: str) -> list[str]:
        return sorted(self._shipped_shelves(kernel))

    def answer(
        self, kernel: str, raw_fields: Mapping[str, Any], device: str | None = None, triton: str | None = None
    ) -> Answer | None:
        """With no `device`, the only one that has records of the kernel is meant."""
        schema = self.schema(kernel)
        shape = schema.parse(raw_fields)
        check_release(triton)
        if not device:
            choices = self.devices(kernel)
            if len(choices) > 1:
                raise AmbiguousDeviceError(kernel, choices)
            if not choices:
                return None
            device = choices[0]
        with self._lock:
            present = Present(
                lambda: self._version(kernel), self._index.environments.get(device), triton or None
            )
            return self._matcher(schema, device, present).by_shape(shape)

    def answer_call(self, call: Call, *, exact_only: bool = False) -> Answer | None:
        """The answer for a running kernel, which knows its own schema, version and environment."""
        with self._lock:
            matcher = self._matcher(
                call.schema, call.device, Present(call.version, call.environment), exact_only
            )
            return (
                matcher.by_signature(call.signature or "")
                if call.shape is None
                else matcher.by_shape(call.shape)
            )

    def winners(self, kernel: str | None = None, device: str | None = None) -> list[Winner]:
        """The winner of every study, under each version and environment. Never shipped ones."""
        with self._lock:
            return [winner for standing in self._standings(kernel, device) for winner in standing.winners]

    def unserved(self, kernel: str | None = None) -> list[Standing]:
        """The shapes whose winners have all been withdrawn."""
        with self._lock:
            return [s for s in self._standings(kernel, None) if s.withdrawn and not s.winners]

    def served(
        self, device: Device | str, environment: Environment, kernel: str | None = None
    ) -> list[Winner]:
        """For each tuned shape, the winner that a program on this device and environment would be given."""
        name = device if isinstance(device, str) else device.name
        with self._lock:
            standings = [s for s in self._standings(kernel, name) if device in (name, s.device)]
        chosen = (
            Present(partial(self._version, s.kernel), environment).preferred(s.winners) for s in standings
        )
        return [winner for winner in chosen if winner]

    def _standings(self, kernel: str | None, device: str | None) -> Iterator[Standing]:
        for name, shelves in sorted(self._index.shelves.items()):
            for device_name, shelf in sorted(shelves.items()):
                if kernel in (None, name) and device in (None, device_name):
                    yield from shelf.standings.values()

    def _version(self, kernel: str) -> str | None:
        stored = self._index.kernels.get(kernel)
        return stored.version if stored else None

    def _shipped_shelves(self, kernel: str) -> Mapping[str, Shelf]:
        """By device. They are read only for a kernel that may have some."""
        return shipped.load().shelves.get(kernel, {}) if self._ships and kernel in builtin_schemas() else {}

    def _matcher(self, schema: Schema, device: str, present: Present, exact_only: bool = False) -> Matcher:
        def shipped_shelf() -> Shelf | None:
            return None if device == INTERPRETER else self._shipped_shelves(schema.name).get(device)

        return Matcher(schema, present, self._index.shelf(schema.name, device), shipped_shelf, exact_only)
