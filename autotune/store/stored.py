"""What the store hands back, beyond the shared values."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device, Environment, Limits, Study, Trial, Winner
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
