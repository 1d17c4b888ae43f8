"""What the store hands back, beyond the shared values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Generic, TypeVar

from tiletune.autotune.values.records import (
    Device,
    Environment,
    Limits,
    Study,
    Timing,
    Trial,
    Workload,
)
from tiletune.autotune.values.schema import Schema
from tiletune.autotune.values.setups import Setup

T = TypeVar("T")
_KEPT_VERSIONS = 32


@dataclass(frozen=True, slots=True)
class StoredKernel:
    """The version seen last. `earlier` holds the others' schemas, the longest unseen first."""

    schema: Schema
    version: str
    earlier: Mapping[str, Schema] = field(default_factory=dict)

    @property
    def versions(self) -> dict[str, Schema]:
        return {**self.earlier, self.version: self.schema}

    def after(self, other: "StoredKernel") -> "StoredKernel":
        """This one, seen later than all of `other`'s versions."""
        earlier = [(v, schema) for v, schema in other.versions.items() if v not in self.versions]
        return replace(self, earlier=dict([*earlier, *self.earlier.items()][-_KEPT_VERSIONS:]))

    def with_targets(self, target_of: Callable[[str], str]) -> "StoredKernel":
        schemas = {v: replace(schema, target=target_of(v)) for v, schema in self.versions.items()}
        return StoredKernel(schemas.pop(self.version), self.version, schemas)


@dataclass(frozen=True, slots=True)
class StoredDevice:
    """`environment` is the last one seen on the device."""

    device: Device
    environment: Environment
    limits: Limits | None = None


@dataclass(frozen=True, slots=True)
class StoredTrial:
    id: int
    study: Study
    trial: Trial
    run: int | None


@dataclass(frozen=True)
class Page(Generic[T]):
    """Pass `next` as `after` for the following page. It is None on the last."""

    items: list[T]
    next: int | None


@dataclass(frozen=True, slots=True)
class Baseline:
    timing: Timing
    measured_at: datetime


@dataclass(frozen=True, slots=True)
class StudyRecord:
    """A study as it travels. `winner` and the failures in force are among `trials`."""

    study: Study
    workload: Workload
    trials: tuple[Trial, ...]
    winner: Trial | None
    withdrawals: tuple[Trial, ...]
    baselines: Mapping[str, Baseline]
    searches: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Snapshot:
    """What goes from one database to another. It names no row, run or place on a machine."""

    kernels: dict[str, StoredKernel]
    devices: list[StoredDevice]
    studies: list[StudyRecord]


@dataclass(frozen=True, slots=True)
class Changes:
    """The studies of shapes that changed, with None for one that a snapshot now leaves out.

    Pass `next` as `since` for more. It is None where there are no more.
    """

    next: int | None
    studies: Mapping[Study, StudyRecord | None]


@dataclass(frozen=True, slots=True)
class Merged:
    """How many trials a merge added, and how many of those became winners."""

    trials: int
    winners: int


@dataclass(frozen=True, slots=True)
class Prunable:
    """How many trials of a kernel on a device, over how many shapes, pruning would delete."""

    kernel: str
    device: str
    setup: Setup
    shapes: int
    trials: int
