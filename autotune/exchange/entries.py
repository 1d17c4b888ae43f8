"""The entries of an export file: what each may hold, and the value that it stands for.

The format is spelled out here, apart from the values, so that renaming a field cannot change it.
"""

from datetime import UTC, datetime
from typing import Annotated, Any, Self

import pydantic
from pydantic import AwareDatetime, FiniteFloat, StrictBool, StrictFloat, StrictInt, StrictStr

from tiletune.autotune.values.evidence import as_round
from tiletune.autotune.values.fields import MAX_INT, Kind
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import (
    Check,
    Device,
    Environment,
    Limits,
    Phase,
    Status,
    Study,
    Timer,
    Timing,
    Trial,
    Workload,
)
from tiletune.autotune.values.schema import Schema
from tiletune.autotune.values.stored import Baseline, StoredDevice, StoredKernel, StudyRecord

Scalar = StrictBool | StrictInt | StrictFloat | StrictStr | None
Value = Scalar | tuple[Scalar, ...]
Count = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
Figure = Annotated[FiniteFloat, pydantic.Field(ge=0)]
Name = Annotated[str, pydantic.Field(min_length=1, max_length=1000, pattern="^[^\\x00]*$")]
Moment = Annotated[
    AwareDatetime, pydantic.Field(gt=datetime(1970, 1, 1, tzinfo=UTC), lt=datetime(9999, 1, 1, tzinfo=UTC))
]


class ExportEntry(pydantic.BaseModel):
    """Keys that it does not know are ignored, so a later release can add some within a version."""

    model_config = pydantic.ConfigDict(from_attributes=True)


class FieldEntry(ExportEntry):
    name: str
    kind: Kind
    default: Value
    required: bool
    choices: tuple[Value, ...]
    minimum: int | None
    maximum: int = MAX_INT
    hidden: bool


class VersionEntry(ExportEntry):
    name: Name
    version: Name
    fields: list[FieldEntry]
    space: dict[str, list[Value]]
    nearest: list[str]
    nearest_declared: bool = False
    where: str | None

    def as_schema(self) -> Schema:
        return Schema.from_json(self.model_dump())


class KernelEntry(VersionEntry):
    earlier: list[VersionEntry] = pydantic.Field(default_factory=list)

    @classmethod
    def of(cls, stored: StoredKernel) -> Self:
        earlier = [VersionEntry(version=v, **schema.to_json()) for v, schema in stored.earlier.items()]
        return cls(version=stored.version, earlier=earlier, **stored.schema.to_json())

    def value(self) -> StoredKernel:
        earlier = {each.version: each.as_schema() for each in self.earlier if each.version != self.version}
        return StoredKernel(self.as_schema(), self.version, earlier)


class ModelEntry(ExportEntry):
    name: Name
    arch: str
    multiprocessors: Count

    def value(self) -> Device:
        return Device(self.name, self.arch, self.multiprocessors)


class EnvironmentEntry(ExportEntry):
    triton: str
    torch: str
    runtime: str
    driver: str

    def value(self) -> Environment:
        return Environment(self.triton, self.torch, self.runtime, self.driver)


class LimitsEntry(ExportEntry):
    bytes_per_s: Figure
    flops_per_s: Figure
    launch_us: Figure


class DeviceEntry(ExportEntry):
    device: ModelEntry
    environment: EnvironmentEntry
    limits: LimitsEntry | None

    def value(self) -> StoredDevice:
        limits = Limits(**dict(self.limits)) if self.limits else None
        return StoredDevice(self.device.value(), self.environment.value(), limits)


class WorkloadEntry(ExportEntry):
    name: str | None
    flops: FiniteFloat | None
    bytes: FiniteFloat | None
    call_signature: str | None


class BaselineEntry(ExportEntry):
    latency_us: Figure
    spread: FiniteFloat
    timer: Timer
    measured_at: Moment

    def value(self) -> Baseline:
        return Baseline(Timing(self.latency_us, self.spread, self.timer), self.measured_at)


class TrialEntry(ExportEntry):
    config: dict[str, Value]
    status: Status
    phase: Phase
    latency_us: Figure | None
    spread: FiniteFloat | None
    error: FiniteFloat | None
    detail: str
    check: Check
    timer: Timer | None
    yardstick_us: Figure | None
    clock_mhz: Count | None
    throttle: str
    timeout_s: FiniteFloat | None
    measured_at: Moment
    uid: Name

    def value(self) -> Trial:
        values: dict[str, Any] = vars(self) | {"config": Config(self.config)}
        return Trial(**values)


class StudyEntry(ExportEntry):
    """`winner` and `withdrawals` name trials of this entry by their uids."""

    kernel: Name
    version: Name
    shape: dict[str, Value]
    device: ModelEntry
    environment: EnvironmentEntry
    workload: WorkloadEntry
    winner: str | None
    withdrawals: list[str]
    baselines: dict[str, BaselineEntry]
    searches: list[Name]
    trials: list[TrialEntry]

    @pydantic.model_validator(mode="after")
    def _has_its_evidence(self) -> Self:
        trials = {trial.uid: trial for trial in self.trials}
        winner = trials.get(self.winner or "")
        if self.winner is not None and not (winner and winner.status == "ok" and winner.phase != "screen"):
            raise ValueError("its winner is not a trial that passed the final check")
        if any(uid not in trials or trials[uid].status == "ok" for uid in self.withdrawals):
            raise ValueError("a withdrawal is not a trial that failed")
        return self

    @staticmethod
    def content_of(record: StudyRecord) -> dict[str, Any]:
        """What `model_dump` would give, in a fifth of the time: a service writes thousands for one reply."""
        study = record.study
        return {
            "kernel": study.kernel,
            "version": study.version,
            "shape": study.shape,
            "device": _content(ModelEntry, study.device),
            "environment": _content(EnvironmentEntry, study.environment),
            "workload": _content(WorkloadEntry, record.workload),
            "winner": record.winner.uid if record.winner else None,
            "withdrawals": [trial.uid for trial in record.withdrawals],
            "baselines": {
                name: {
                    "latency_us": each.timing.latency_us,
                    "spread": each.timing.spread,
                    "timer": each.timing.timer,
                    "measured_at": _moment(each.measured_at),
                }
                for name, each in sorted(record.baselines.items())
            },
            "searches": record.searches,
            "trials": [
                _content(TrialEntry, trial) | {"measured_at": _moment(trial.measured_at)}
                for trial in record.trials
            ],
        }

    def value(self) -> StudyRecord:
        trials = {trial.uid: trial.value() for trial in self.trials}
        if winner := trials.get(self.winner or ""):
            # Release 0.1.0 gave each finalist of a round a time of its own.
            later = [trial for trial in trials.values() if trial.measured_at > winner.measured_at]
            trials |= {trial.uid: trial for trial in as_round(later, winner.measured_at)}
        return StudyRecord(
            Study(
                self.kernel, self.version, Shape(self.shape), self.device.value(), self.environment.value()
            ),
            Workload(**dict(self.workload)),
            tuple(trials.values()),
            trials.get(self.winner or ""),
            tuple(trials[uid] for uid in self.withdrawals),
            {name: baseline.value() for name, baseline in self.baselines.items()},
            tuple(self.searches),
        )


_KEYS = {kind: tuple(kind.model_fields) for kind in (ModelEntry, EnvironmentEntry, WorkloadEntry, TrialEntry)}


def _content(kind: type[Any], value: Any) -> dict[str, Any]:
    return {key: getattr(value, key) for key in _KEYS[kind]}


def _moment(at: datetime) -> str:
    return at.isoformat().replace("+00:00", "Z")
