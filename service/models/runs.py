"""Asking for a run, and what is known of one."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from tiletune.service.limits import MAX_RUN_SHAPES
from tiletune.service.models.common import Input, Next, Shape, Text

State = Literal["queued", "running", "done", "failed", "cancelled"]


class NewRun(Input):
    kind: Literal["validate", "tune"]
    kernel: Text | None = Field(None, description="A registered name, never a file or a module.")
    shapes: list[Shape] | None = Field(
        None,
        max_length=MAX_RUN_SHAPES,
        fail_fast=True,
        description="A validation with none checks every stored winner.",
    )
    device: Text | None = Field(
        None, min_length=1, description="Only a worker with this model of device may take it."
    )
    triton: Text | None = Field(
        None, min_length=1, description="Only a worker with this Triton may take it: 3.6 or 3.6.0."
    )
    budget: int | None = Field(
        None, ge=1, lt=2**31, strict=True, description="tune: the most configurations tried for a shape."
    )
    strategy: Literal["guided", "random", "exhaustive"] | None = Field(None, description="tune")
    retune: bool = Field(False, description="validate: search again where a winner is slower or broken.")


class Progress(BaseModel):
    done: float = Field(description="Shapes finished, with a fraction for those under way.", examples=[2.5])
    total: int = Field(examples=[22])
    note: str


class Run(BaseModel):
    id: int = Field(examples=[7])
    kind: str = Field(examples=["validate"])
    kernel: str | None
    state: State
    progress: Progress
    waiting: str | None = Field(description="Why a queued run has not started, where no worker can take it.")
    cancelling: bool = Field(description="A cancel was asked for, and the worker has yet to stop.")
    worker: str | None = Field(description="host:pid of the process that runs it, or ran it.")
    error: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    request: dict[str, Any] | None = Field(None, description="Left out of lists.")
    results: list[dict[str, Any]] | None = Field(
        None, description="As on the command line. Left out of lists."
    )


class Runs(BaseModel):
    items: list[Run]
    next: Next
