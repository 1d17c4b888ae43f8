"""Runs, and the workers that take them from the queue."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any


class RunState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(frozen=True, slots=True)
class Progress:
    done: float = 0.0
    total: int = 0
    note: str = ""


@dataclass(frozen=True, slots=True)
class Run:
    """A `durable` run is queued for workers; any other is a command's own. Lists leave out `results`."""

    id: int
    kind: str
    kernel: str | None
    state: RunState
    durable: bool
    cancelling: bool
    progress: Progress
    worker: str | None
    error: str
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    request: dict[str, Any] | None = None
    results: list[Any] | None = None


@dataclass(frozen=True, slots=True)
class Claim:
    """The right to work on a run. It is void once another worker has claimed the run after it."""

    run: int
    number: int
    deaths: int


@dataclass(frozen=True, slots=True)
class WorkerRecord:
    """What a worker can run. `devices` and `kernels` are names."""

    name: str
    devices: list[str]
    triton: str
    kernels: list[str]


@dataclass
class OwnRun:
    """A run that this process does itself. Its `results` are stored when it ends."""

    id: int
    results: list[Any] | None = None
