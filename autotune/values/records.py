"""What is measured and stored."""

import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Literal

from tiletune.autotune.values.mappings import Config, Shape

INTERPRETER = "interpreter"
Check = Literal["reference", "majority", "unchecked"]
Timer = Literal["graph", "events", "clock"]


def now() -> datetime:
    return datetime.now(UTC)


class Status(StrEnum):
    OK = "ok"
    WRONG = "wrong"
    UNFIT = "unfit"
    CRASHED = "crashed"
    TIMEOUT = "timeout"


class Phase(StrEnum):
    """Why a trial was run. Only `FINAL` and `VALIDATION` trials, checked on a second seed, can win."""

    SCREEN = "screen"
    FINAL = "final"
    VALIDATION = "validation"


class Verdict(StrEnum):
    SAME = "same"
    FASTER = "faster"
    SLOWER = "slower"
    BROKEN = "broken"
    SKIPPED = "skipped"


@dataclass(frozen=True, slots=True)
class Device:
    """A model of device, not one card."""

    name: str
    arch: str
    multiprocessors: int

    @property
    def simulated(self) -> bool:
        return self.name == INTERPRETER


@dataclass(frozen=True, slots=True)
class Environment:
    """`runtime` is the CUDA or ROCm version. Another Triton, torch or driver makes a record stale."""

    triton: str
    torch: str
    runtime: str = ""
    driver: str = ""


@dataclass(frozen=True, slots=True)
class Study:
    """All that trials must share to be compared."""

    kernel: str
    version: str
    shape: Shape
    device: Device
    environment: Environment


@dataclass(frozen=True, slots=True)
class Workload:
    """Facts about a shape. `call_signature` matches the calls of a kernel that has no `key`."""

    name: str | None = None
    flops: float | None = None
    bytes: float | None = None
    call_signature: str | None = None


@dataclass(frozen=True, slots=True)
class Timing:
    """The mean of the middle half of the replays. `spread` is their interquartile range over that."""

    latency_us: float
    spread: float = 0.0
    timer: Timer = "graph"


@dataclass(frozen=True, slots=True)
class Trial:
    """One configuration, checked and timed once. `uid` lets a trial be stored or imported twice safely.

    `error` is the largest error relative to the output's scale; `detail` the reason for a failure.
    """

    config: Config
    status: Status
    phase: Phase = Phase.SCREEN
    latency_us: float | None = None
    spread: float | None = None
    error: float | None = None
    detail: str = ""
    check: Check = "reference"
    timer: Timer | None = None
    yardstick_us: float | None = None
    clock_mhz: int | None = None
    throttle: str = ""
    timeout_s: float | None = None
    measured_at: datetime = field(default_factory=now)
    uid: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def ok(self) -> bool:
        return self.status is Status.OK


@dataclass(frozen=True, slots=True)
class Winner:
    study: Study
    trial: Trial
    workload: Workload = Workload()
    shipped: bool = False


@dataclass(frozen=True, slots=True)
class Limits:
    """What a device was measured to do at best."""

    bytes_per_s: float
    flops_per_s: float
    launch_us: float


@dataclass(frozen=True, slots=True)
class Validation:
    """A verdict on a stored winner, with its evidence.

    `trial` is what was seen now, in `study`; both are None where it was skipped. `ratio` is the latency
    now over the latency when tuned. `replacement` is what is served in the winner's place. `file` holds the
    kernel that was checked. A skip is `excused` where no edit could have made it run here. `default_fault`
    is the failure of a default that calls ran in the winner's place until this verdict.
    """

    winner: Winner
    verdict: Verdict
    detail: str = ""
    study: Study | None = None
    trial: Trial | None = None
    ratio: float | None = None
    replacement: Config | None = None
    file: str | None = None
    excused: bool = False
    default_fault: Trial | None = None
