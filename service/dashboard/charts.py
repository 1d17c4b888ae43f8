"""What static/charts.js draws. Texts are plain: the script escapes them for Plotly."""

from dataclasses import dataclass
from typing import Literal

Role = Literal["winner", "peer", "default", "trial", "best", "limit", "era"]


@dataclass
class Axis:
    """With `labels` it is one of categories, and a value along it is an index into them."""

    title: str
    scale: Literal["linear", "log", "date"] = "log"
    labels: list[str] | None = None


@dataclass
class Point:
    """`notes` are the lines shown on hovering, and a click follows `link`."""

    x: float | str
    y: float
    notes: list[str]
    link: str | None = None


@dataclass
class Series:
    name: str
    role: Role
    points: list[Point]


@dataclass
class Scatter:
    title: str
    x: Axis
    y: Axis
    series: list[Series]

    def __post_init__(self) -> None:
        self.series = [series for series in self.series if series.points]

    def __bool__(self) -> bool:
        return bool(self.series)


@dataclass
class Cell:
    """`slowdown` is against the fastest cell, and None where every trial failed."""

    slowdown: float | None
    label: str
    notes: list[str]
    winner: bool


@dataclass
class HeatMap:
    """`cells[y][x]` is None where nothing was tried."""

    x: Axis
    y: Axis
    cells: list[list[Cell | None]]
