"""What the store hands back, beyond the shared values."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Generic, TypeVar

from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import (
    Device,
    Environment,
    Limits,
    Study,
    Timing,
    Trial,
    Winner,
    Workload,
)
from tiletune.autotune.values.schema import Schema

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class StoredKernel:
    schema: Schema
    version: str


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


@dataclass(frozen=True, slots=True)
class Standing:
    """A shape's winners over all versions and environments, newest first, and what is barred from it."""

    kernel: str
    device: Device
    shape: Shape
    winners: tuple[Winner, ...]
    withdrawn: frozenset[Config] = frozenset()


@dataclass(frozen=True, slots=True)
class Standings:
    """Pass `revision` as `since` to get only what changes from now on."""

    revision: int
    items: list[Standing]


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
    """A study as it travels. `winner` and the trials that withdraw a configuration are among `trials`."""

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
    """The studies of the shapes that changed up to `revision`. None: a snapshot now leaves that one out."""

    revision: int
    studies: Mapping[Study, StudyRecord | None]


@dataclass(frozen=True, slots=True)
class Merged:
    """How many trials a merge added, and how many of those became winners."""

    trials: int
    winners: int
