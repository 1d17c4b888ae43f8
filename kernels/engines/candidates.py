"""The tiles worth compiling for a layer, the most promising first. A compile costs a hundred timings."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.records import Device
from tiletune.kernels.engines.schema import TILE

_SHARED_BYTES = {"sm_80": 166_912, "sm_90": 232_448, "sm_100": 232_448, "sm_103": 232_448}
_LEAST_SHARED_BYTES = 101_376
_MOST_ACCUMULATORS = 128  # a thread has 255 registers
_WARPGROUP_ROWS = 64


class Tile(NamedTuple):
    """In the order of an entry."""

    m: int
    n: int
    k: int
    group: int
    warps: int
    stages: int

    def knobs(self, prefix: str = "") -> dict[str, int]:
        return {prefix + knob: value for knob, value in zip(TILE, self[1:], strict=True)}


class Sides(NamedTuple):
    n: int
    k: int


def up_sides(shape: Shape) -> Sides:
    return Sides(shape["width"] * (1 + shape["gated"]), shape["hidden"])


def down_sides(shape: Shape) -> Sides:
    return Sides(shape["hidden"], shape["width"])


def rows_per_expert(shape: Shape) -> float:
    return shape["tokens"] * shape["top_k"] / (shape["experts"] * shape["ep"])


def heights(shape: Shape) -> list[int]:
    """Near the rows of a busy expert. Taller blocks are mostly padding; lower ones read weights again."""
    rows = rows_per_expert(shape)
    usual = _usual_height(shape)
    near = [m for m in (16, 32, 64, 128, 256) if usual / 2 <= m <= (4 if rows >= 2 else 2) * usual]
    return [8, *near] if rows <= 4 else near


def tiles(shape: Shape, device: Device, gemms: Sequence[Sides], block_rows: Sequence[int]) -> list[Tile]:
    """For one tile that serves all of `gemms`."""
    fitting = (tile for tile in _all(shape, gemms, block_rows) if _fits(tile, shape, device))
    return sorted(fitting, key=lambda tile: _doubt(tile, shape, device, gemms))


def _all(shape: Shape, gemms: Sequence[Sides], block_rows: Sequence[int]) -> Iterator[Tile]:
    widest, longest = max(gemm.n for gemm in gemms), max(gemm.k for gemm in gemms)
    # A step along K has one scale. Beyond a block, vLLM shortens it and SGLang computes nonsense.
    deepest = min(shape["block"]) if "block" in shape else math.inf
    shortest = min(64 if shape["fp8"] != "none" else 32, deepest, longest)
    for tile in map(Tile._make, itertools.product(block_rows, *TILE.values())):
        is_short = tile.k < shortest or (tile.k == 32 and tile.m < 64 and all(g.k % 64 == 0 for g in gemms))
        is_idle = tile.n >= max(2 * widest, 64) or tile.k >= max(2 * longest, 64)
        if tile.k <= max(deepest, 32) and not is_idle and not (is_short and tile.k < deepest):
            yield tile


def _fits(tile: Tile, shape: Shape, device: Device) -> bool:
    """Whether it stays in registers and shared memory, and has work for all its warps."""
    accumulators = tile.m * tile.n // (32 * tile.warps)
    stage_bytes = (tile.m + tile.n) * tile.k * (2 if shape["fp8"] == "none" else 1)
    # Asynchronous multiplies hold a buffer for each stage. The older ones keep one stage in registers.
    buffers = tile.stages - (tile.m < _WARPGROUP_ROWS or device.arch != "sm_90")
    return (
        accumulators * (1 + ("block" in shape)) <= _MOST_ACCUMULATORS
        and (tile.warps == 4 or tile.m * tile.n >= 1024)
        and (tile.m < 128 or tile.n >= 64)
        and buffers * stage_bytes <= _SHARED_BYTES.get(device.arch, _LEAST_SHARED_BYTES)
    )


def _usual_height(shape: Shape) -> int:
    return min(
        max(1 << round(math.log2(2 * rows_per_expert(shape) + 1)), 16), 64 if "block" in shape else 128
    )


def _doubt(tile: Tile, shape: Shape, device: Device, gemms: Sequence[Sides]) -> float:
    """How far it lies from what usually wins, in doublings. It only orders the first tries."""

    def apart(value: float, usual: float) -> float:
        return abs(math.log2(value / usual))

    blocks = min(shape["tokens"] * shape["top_k"] / shape["ep"], shape["experts"])
    is_tall, size = tile.m >= _WARPGROUP_ROWS, 2 if shape["fp8"] == "none" else 1
    filling = blocks * gemms[0].n / max(device.multiprocessors, 1)  # the widest that leaves no core idle
    step_bytes = 128 if is_tall else 256
    return (
        1.5 * apart(tile.m, _usual_height(shape))
        + apart(tile.n, min(max(filling, 32), 128))
        + apart(tile.k, min(step_bytes / size, max(gemm.k for gemm in gemms)))
        + apart(tile.warps, 8 if tile.m * tile.n > 8192 else 4)
        + 1.5 * apart(tile.stages, 5 if filling < 64 else 3.4)
        + 0.15 * apart(tile.group, 16 if is_tall else 1)
    )
