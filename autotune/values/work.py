"""What the tuner and its worker processes send each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device, Environment, Limits, Timing, Trial, Workload
from tiletune.autotune.values.schema import Schema


@dataclass(frozen=True)
class LoadedKernel:
    """A kernel that the workers have imported."""

    schema: Schema
    version: str
    file: str


@dataclass(frozen=True)
class InputsKey:
    """Names one set of inputs."""

    target: str
    shape: Shape
    seed: int


@dataclass(frozen=True)
class SearchPlan:
    """What can be tried for a shape. Where `ranked`, the kernel's model put the best `candidates` first.

    Where `is_sample`, they are a part of a large space, and a search adds the neighbours of its best.
    """

    candidates: list[Config]
    ranked: bool
    default: Config
    is_sample: bool = False
    rivals: Mapping[str, Config] = field(default_factory=dict)
    refinements: int = 0


@dataclass(frozen=True)
class TrialReply:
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


class PreparerCalls(Protocol):
    """What a worker with no device can be asked. `measure.preparer` answers."""

    def describe(self, target: str) -> LoadedKernel: ...
    def targets_in(self, place: str) -> list[str]: ...
    def plan(
        self, target: str, shape: Shape, device: Device, fixed: Mapping[str, Sequence[Any]], may_sample: bool
    ) -> SearchPlan: ...
    def around(
        self, target: str, shape: Shape, fixed: Mapping[str, Sequence[Any]], known: Sequence[Config]
    ) -> list[Config]: ...
    def refined(
        self,
        target: str,
        shape: Shape,
        device: Device,
        fixed: Mapping[str, Sequence[Any]],
        step: int,
        leader: Config,
    ) -> list[Config]: ...
    def other_shapes(self, target: str, shape: Shape) -> list[Shape]: ...
    def workload(self, target: str, shape: Shape) -> Workload: ...
    def complete(self, target: str, shape: Shape, device: Device, config: Config) -> Config: ...
    def load(self, target: str) -> None: ...
    def run(self, target: str, work: Callable[[], Any]) -> Any: ...
    def compile(self, job: bytes) -> str | None: ...


class MeasurerCalls(Protocol):
    """What a worker on a device can be asked. `measure.measurer` answers."""

    def identify(self) -> tuple[Device, Environment, str]: ...
    def load(self, target: str) -> None: ...
    def prepare(self, inputs_key: InputsKey) -> str: ...
    def release(self, inputs_key: InputsKey) -> None: ...
    def call_signature(self, inputs_key: InputsKey) -> str | None: ...
    def compile_jobs(self, inputs_key: InputsKey, configs: Sequence[Config]) -> list[list[bytes]]: ...
    def trial(self, inputs_key: InputsKey, config: Config, best_us: float | None) -> TrialReply: ...
    def race(self, inputs_key: InputsKey, configs: Sequence[Config], peers: bool, thorough: bool) -> Race: ...
    def limits(self) -> Limits | None: ...
