"""Look-ups and their answers."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from tiletune.autotune.values.records import Check
from tiletune.service.limits import MAX_LOOKUPS
from tiletune.service.models.common import Config, Environment, Error, Input, Shape, Text


class Answer(BaseModel):
    """A configuration and its evidence. The figures are those of `tuned_shape`."""

    kernel: str = Field(examples=["gemm"])
    device: str = Field(examples=["NVIDIA H100 80GB HBM3"])
    shape: Shape
    config: Config
    match: Literal["exact", "nearest"]
    tuned_shape: Shape
    distance: float
    latency_us: float | None
    spread: float | None = Field(description="The interquartile range over the latency.")
    error: float | None = Field(description="The largest error, relative to the output's scale.")
    check: Check
    stale: bool = Field(description="Measured under another kernel version or environment.")
    simulated: bool = Field(description="Checked in Triton's interpreter: the latency says nothing of a GPU.")
    shipped: bool = Field(description="One of the winners that come with the package.")
    measured_at: datetime
    environment: Environment
    kernel_version: str


class Lookup(Input):
    kernel: Text
    shape: Shape = Field(default_factory=dict)
    device: Text | None = None
    triton: Text | None = None
    kernel_version: Text | None = None


class Lookups(Input):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"items": [{"kernel": "gemm", "shape": {"m": m, "n": 4096, "k": 4096}} for m in (1, 512)]}
            ]
        }
    )

    items: list[Lookup] = Field(max_length=MAX_LOOKUPS, fail_fast=True)


class LookupOutcome(BaseModel):
    """What `GET /v1/best/{kernel}` would have given: its status, and the answer or the error."""

    status: int = Field(examples=[200])
    answer: Answer | None
    error: Error | None


class Answers(BaseModel):
    items: list[LookupOutcome]
