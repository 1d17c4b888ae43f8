"""What the tuner and its worker processes send each other."""

from dataclasses import dataclass, field

from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Timing, Trial, Workload
from tiletune.autotune.values.schema import Schema


@dataclass(frozen=True)
class Loaded:
    """A kernel that the workers have imported."""

    schema: Schema
    version: str
    file: str


@dataclass(frozen=True)
class Problem:
    """Names one set of inputs."""

    target: str
    shape: Shape
    seed: int


@dataclass(frozen=True)
class Plan:
    """What can be tried for a shape. Where `ranked`, the kernel's model put the best `candidates` first."""

    candidates: list[Config]
    ranked: bool
    default: Config
    workload: Workload


@dataclass(frozen=True)
class Outcome:
    """`spoiled` says that the worker must be replaced."""

    trial: Trial
    spoiled: bool = False


@dataclass(frozen=True)
class Race:
    """Timings from the same interleaved rounds."""

    configs: dict[Config, Timing]
    peers: dict[str, Timing] = field(default_factory=dict)
    probes: dict[str, Timing] = field(default_factory=dict)
    yardstick_us: float | None = None
    clock_mhz: int | None = None
    throttle: str = ""
