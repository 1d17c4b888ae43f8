"""A comparison of two sets of versions."""

from typing import Literal

from pydantic import BaseModel, Field

from tiletune.service.models.common import Config, Environment, Shape

Outcome = Literal["broken", "slower", "faster", "mended", "same", "unchecked", "new"]


class Versions(Environment):
    kernel_version: str


class Comparison(BaseModel):
    kernel: str = Field(examples=["gemm"])
    device: str
    old: Versions
    new: Versions
    differs: list[str] = Field(examples=[["triton", "torch"]])
    shapes: int


class Side(BaseModel):
    config: Config | None = Field(description="The winner; null where there is none.")
    latency_us: float | None
    versions: Versions


class ShapeChange(BaseModel):
    kernel: str = Field(examples=["gemm"])
    name: str | None
    device: str
    shape: Shape
    verdict: Outcome
    detail: str
    ratio: float | None = Field(description="The new latency over the old, allowing for the yardstick.")
    old: Side | None
    new: Side | None
    differs: list[str]


class Diff(BaseModel):
    counts: dict[Outcome, int]
    comparisons: list[Comparison]
    results: list[ShapeChange] = Field(description="Gravest first.")
