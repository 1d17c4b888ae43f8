"""Kernels, devices and trials."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from tiletune.autotune.values.records import Check, Phase, Status, Timer
from tiletune.service.models.common import Config, Environment, Next, Shape


class ShapeField(BaseModel):
    name: str = Field(examples=["n"])
    kind: str = Field(examples=["int"])
    required: bool
    default: Any = None
    choices: list[Any]


class Kernel(BaseModel):
    name: str = Field(examples=["gemm"])
    installed: bool = Field(description="False for a kernel that runs only where `--load` names its file.")
    version: str | None = Field(description="The last version seen; null if it was never tuned here.")
    fields: list[ShapeField]
    space: dict[str, list[Any]] = Field(examples=[{"block_m": [64, 128], "split_k": [1, 2, 4]}])
    nearest: list[str] = Field(description="The fields that a nearest match may vary.")
    devices: list[str] = Field([], description="The models of device that have records of it.")


class Kernels(BaseModel):
    items: list[Kernel]


class Device(BaseModel):
    name: str = Field(examples=["NVIDIA H100 80GB HBM3"])
    arch: str = Field(examples=["sm_90"])
    multiprocessors: int = Field(examples=[132])
    simulated: bool
    environment: Environment = Field(description="The last one seen on this model of device.")


class Devices(BaseModel):
    items: list[Device]


class Trial(BaseModel):
    id: int
    run: int | None
    kernel: str = Field(examples=["gemm"])
    kernel_version: str
    device: str = Field(examples=["NVIDIA H100 80GB HBM3"])
    environment: Environment
    shape: Shape
    config: Config
    status: Status
    phase: Phase
    latency_us: float | None
    spread: float | None
    error: float | None
    detail: str = Field(description="Why it failed.")
    check: Check
    timer: Timer | None
    simulated: bool
    measured_at: datetime


class Trials(BaseModel):
    items: list[Trial]
    next: Next
