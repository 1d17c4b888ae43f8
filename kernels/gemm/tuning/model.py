"""A small model of waves and bytes, which says what configurations are worth trying for a shape.

Three steps: list tilings that suit the shape, drop those that cannot fit, and rank the rest. The rates are
the H100's; on another GPU they still order configurations sensibly.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tiletune.autotune.values.dtypes import itemsize
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device
from tiletune.kernels.formats.fields import formats_in
from tiletune.kernels.gemm.schedules import MODELLED, SCHEDULES, SPECIALISED, is_legal
from tiletune.kernels.gemm.schema import LIST_SPACE, SPACE
from tiletune.kernels.gemm.tuning.routing import deal_rows

_SHARED_BYTES = {"sm_80": 166_912, "sm_90": 232_448, "sm_100": 232_448, "gfx942": 65_536}
_LEAST_SHARED_BYTES = 65_536
_STAGING_BYTES = 33_792
# In a microsecond: what one multiprocessor multiplies and draws from L2, and what all draw from memory.
_MACS, _L2_BYTES, _MEMORY_BYTES = 3.2e6, 125e3, 3.1e6
# From asking for a stage to having it; what a tile spends outside its loop; and the meeting of its slices.
_LOAD_US, _ENDS_US, _MEET_US = 1.35, 0.8, 3.2
# The rowwise kernel's: a multiprocessor's instructions and its bytes from L2, and all bytes from memory.
_INSTRUCTIONS, _UNSHARED_BYTES, _STREAMED_BYTES = 6e3, 36e3, 3.2e6
_LONE_ELEMENTS, _MOST_LONE_ELEMENTS = 9e3, 48  # in a microsecond, and for a thread
_DRIFT = {"specialised": 1.07, "persistent": 1.02, "dealt": 1.02}


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    swap: bool = False
    schedule: str = "tiled"
    tma: bool = True


# Columns, step along K and warps: 32 to 128 weights for each thread, all in flight at once.
ROWWISE = tuple(
    Tiling(1, *sides, num_stages=1, schedule="rowwise", tma=False)
    for sides in (
        *((8, 256, 1), (4, 512, 1), (2, 1024, 1), (4, 1024, 1)),
        *((4, 1024, 4), (2, 2048, 4), (2, 4096, 4), (1, 8192, 8)),
    )
)
# What a call falls back on: few, so that choosing is quick and a model needs few compiles.
_DEFAULTS = (
    Tiling(16, 64, 64, 4, 7, swap=True),
    Tiling(16, 64, 128, 4, 5, swap=True),
    Tiling(16, 64, 128, 4, 10, swap=True),
    Tiling(16, 128, 128, 4, 3, swap=True),
    Tiling(32, 64, 128, 4, 4, swap=True),
    Tiling(32, 128, 64, 4, 5, swap=True),
    Tiling(64, 32, 128, 4, 9),
    Tiling(64, 64, 128, 4, 7),
    Tiling(64, 128, 128, 4, 4),
    Tiling(64, 128, 64, 4, 4),
    Tiling(128, 128, 64, 8, 3),
    Tiling(128, 128, 64, 8, 6, schedule="specialised"),
    Tiling(128, 128, 128, 8, 3, schedule="specialised"),
    *(Tiling(128, 256, 64, 8, 4, schedule=schedule) for schedule in MODELLED),
    Tiling(128, 128, 32, 8, 3),
    Tiling(64, 64, 32, 4, 3),
    Tiling(32, 32, 32, 4, 2),
)


def sizes_of(shape: Shape) -> list[tuple[int, int, int]]:
    """M, N and K of each group that has an output."""
    rows = shape.get("ms") or deal_rows(shape.get("groups", 1), shape["m"])
    ns, ks = (shape.get(f"{side}s") or [shape[side]] * len(rows) for side in "nk")
    return [(m, n, k) for m, n, k in zip(rows, ns, ks, strict=True) if m and n]


def bytes_of(shape: Shape, sizes: list[tuple[int, int, int]]) -> int:
    """The least traffic: each operand read once, and the output written once."""
    (a, b), dtype = formats_in(shape), shape["dtype"]
    out_size = itemsize(shape["out_dtype"]) * (1 + shape["source"])
    return sum(a.bytes_of(m, k, dtype) + b.bytes_of(n, k, dtype) + m * n * out_size for m, n, k in sizes)


class Work:
    """A shape as the model sees it: problems of M×N×K, on a device."""

    rowwise: tuple[Tiling, ...] = ROWWISE
    defaults: tuple[Tiling, ...] = _DEFAULTS
    drift = _DRIFT

    def __init__(self, shape: Shape, device: Device) -> None:
        self.listed = "ns" in shape
        self.sizes = sizes_of(shape) or [(1, 1, 1)]
        self.largest = [max(sides) for sides in zip(*self.sizes, strict=True)]
        self.size = itemsize(shape["dtype"])
        self.a_format, self.b_format = formats_in(shape)
        self.a_size = 1 if self.a_format.kind == "fp8" else self.size
        self.b_size = {"plain": self.size, "fp8": 1, "mxfp4": 0.5}[self.b_format.kind]
        self.bytes = bytes_of(shape, self.sizes)
        self.macs = _MACS if self.size == 2 else _MACS / (2 if shape["tf32"] else 16)
        self.macs *= 2 if self.a_size == 1 else 1
        self.multiprocessors = device.multiprocessors or 1
        self.shared_bytes = _SHARED_BYTES.get(device.arch, _LEAST_SHARED_BYTES)
        _, n, k = self.largest
        self.aligned = (
            k * self.a_size % 16 == 0 and (n if shape["layout"][1] == "n" else k) * self.b_size % 16 == 0
        )
        self.has_tma = self.aligned and not self.listed and device.arch in ("sm_90", "sm_100")
        plain = is_legal({"schedule": "specialised"}, shape) and shape["layout"][0] == "n" and n % 8 == 0
        self.specialises = self.has_tma and plain and device.arch == "sm_90"
        self.goes_rowwise = (
            shape["layout"] == "nt" and not self.listed and is_legal({"schedule": "rowwise"}, shape)
        )
        self._counted: dict[tuple[int, int], tuple[int, float]] = {}

    def tiles(self, block_m: int, block_n: int) -> tuple[int, float]:
        """How many tiles there are, and their mean K."""
        if (block_m, block_n) not in self._counted:
            counts = [(math.ceil(m / block_m) * math.ceil(n / block_n), k) for m, n, k in self.sizes]
            tiles = sum(count for count, _ in counts)
            self._counted[block_m, block_n] = tiles, sum(count * k for count, k in counts) / tiles
        return self._counted[block_m, block_n]

    def stage_bytes(self, t: Tiling) -> int:
        return int((t.block_m * self.a_size + t.block_n * self.b_size) * t.block_k)

    def fits(self, t: Tiling, programs: int = 1) -> bool:
        if t.schedule == "rowwise":
            return self.goes_rowwise
        beside = 1024 if t.schedule == "tiled" else _STAGING_BYTES
        allowed = self.specialises or t.schedule not in SPECIALISED
        if self.b_format.kind != "plain":
            # Widened operands pass through shared memory again, and a step's own sums take registers.
            beside += (t.block_m + t.block_n) * max(4 * t.block_k, 256)
            allowed &= t.block_m * t.block_n <= 2048 * t.num_warps
        return allowed and programs * (t.num_stages * self.stage_bytes(t) + beside) <= self.shared_bytes

    def splits(self, t: Tiling) -> list[int]:
        """Splitting K pays only while it fills the device."""
        tiles, k = self.tiles(t.block_m, t.block_n)
        if (splits := SCHEDULES[t.schedule].splits) == "the last wave":
            return [1, 4] if 0 < 2 * (tiles % self.multiprocessors) <= self.multiprocessors else [1]
        most = min(4 * self.multiprocessors / tiles, k / t.block_k / 2) if splits == "every tile" else 1
        return [split for split in LIST_SPACE["split_k"] if split == 1 or split <= most]

    def depths(self, t: Tiling) -> list[int]:
        """The deepest pipelines at which one, two or three programs share a multiprocessor."""
        sharing = (1, 2, 3) if t.schedule == "tiled" else (1,)
        useful = max(3, math.ceil(self.largest[2] / t.block_k) + 1)
        deeper = [
            t._replace(num_stages=stages) for stages in LIST_SPACE["num_stages"] if 3 <= stages <= useful
        ]
        deepest = {max((d.num_stages for d in deeper if self.fits(d, count)), default=0) for count in sharing}
        return sorted(deepest - {0})

    def load_us(self, t: Tiling) -> float:
        """Unaligned rows of 16 bits are loaded an element at a time, and too many for a thread spill."""
        if self.aligned or self.size > 2:
            return self.stage_bytes(t) / _L2_BYTES * (1.0 if t.tma else 1.15)
        elements = (t.block_m + t.block_n) * t.block_k
        return elements / _LONE_ELEMENTS * max(1.0, elements / (32 * t.num_warps) / _MOST_LONE_ELEMENTS) ** 2

    def math_us(self, t: Tiling) -> float:
        """For one step. A narrow tile keeps the tensor cores waiting for shared memory."""
        return (
            t.block_m * t.block_n * t.block_k / self.macs * max(1.0, 0.78 + 19 / t.block_m + 19 / t.block_n)
        )

    def rowwise_instructions(self, t: Tiling) -> float:
        """A thread's, for each of its places along K."""
        return 1.8 + 4.1 * t.block_n

    def rowwise_us(self, t: Tiling) -> float:
        rows, (_, n, k) = sum(m for m, _, _ in self.sizes), self.largest
        steps, each = math.ceil(k / t.block_k), t.block_k / (32 * t.num_warps)
        instructions = (
            rows * n / t.block_n * t.num_warps * (140 + steps * each * self.rowwise_instructions(t))
        )
        busy_us = max(instructions / _INSTRUCTIONS, rows * n * k * self.b_size / _UNSHARED_BYTES)
        # With no pipeline, each further step waits for memory again.
        return 4.6 + max(busy_us / self.multiprocessors, self.bytes / _STREAMED_BYTES) + 0.3 * (steps - 1)

    def estimate_us(self, t: Tiling, split: int) -> float:
        if t.schedule == "rowwise":
            return self.rowwise_us(t)
        tiles, k = self.tiles(t.block_m, t.block_n)
        area, stage_bytes = t.block_m * t.block_n, self.stage_bytes(t)
        steps = math.ceil(k / t.block_k)
        if t.schedule == "tiled":
            steps, turns = math.ceil(steps / split), float(math.ceil(tiles * split / self.multiprocessors))
        else:
            turns, left = divmod(tiles, self.multiprocessors)
            turns += 1 / min(split, self.multiprocessors // left) if left else 0
        room = min(self.shared_bytes // (t.num_stages * stage_bytes), 32_768 // area, 32 // t.num_warps)
        together = max(1, min(turns, room)) if t.schedule == "tiled" else 1
        math_us, load_us = self.math_us(t), self.load_us(t)
        wait_us = _LOAD_US / (min(t.num_stages - 1, steps) * together or 1)
        ends_us = (_ENDS_US + area / 2e4) / together * {"tiled": 1.0, "persistent": 0.6}.get(t.schedule, 0.35)
        busy_us = turns * (steps * (max(math_us, load_us, wait_us) + 0.1 * wait_us) + ends_us)
        if t.schedule == "specialised" and turns > 1:  # it skips the empty half of a group's last tile
            busy_us *= 0.3 + 0.35 * self.tiles(t.block_m // 2, t.block_n)[0] / tiles
        # Programs that drift apart share less of what they read, and keeping them together costs a wait.
        busy_us = busy_us * self.drift.get(t.schedule, 1.0) + 0.45 * turns * (t.schedule == "lockstep")
        memory_us = self.bytes / _MEMORY_BYTES * (1.02 if t.block_k * self.size < 256 else 1.0)  # short runs
        rows = min(t.block_m, self.largest[0])
        reduce_us = 0.0 if split == 1 else _MEET_US + (2 + split / 16) * rows * t.block_n * 4 / _L2_BYTES
        start_us = 5.2 + 0.3 * t.tma + 0.5 * (t.schedule in SPECIALISED)  # a tensor map is one more fetch
        start_us += 0.1 * max(0, t.num_stages - steps)  # stages that stay empty are still set up
        return start_us + (busy_us**4 + memory_us**4) ** 0.25 + reduce_us

    def config(self, t: Tiling, split: int, band: int = 8) -> Config:
        knobs = {**t._asdict(), "split_k": split, "band": band}
        return Config((knob, knobs[knob]) for knob in (LIST_SPACE if self.listed else SPACE))

    def ranked(self, tilings: Iterable[Tiling]) -> list[tuple[float, Tiling, int]]:
        return sorted((self.estimate_us(t, s), t, s) for t in tilings if self.fits(t) for s in self.splits(t))

    def tilings(self) -> Iterator[Tiling]:
        limits = [max(2 * side - 1, least) for side, least in zip(self.largest, (16, 32, 64), strict=True)]
        knobs = ("block_m", "block_n", "block_k")
        blocks = [
            [b for b in LIST_SPACE[knob] if b <= most] for knob, most in zip(knobs, limits, strict=True)
        ]
        for m, n, k in itertools.product(*blocks):
            is_deep = k * self.size >= 128 or not self.aligned
            if m * n <= 32_768 and n >= 32 and is_deep and (m + n) * k * self.size >= 8192:
                for kind in self._kinds(m, n, k):
                    yield from (kind._replace(num_stages=stages) for stages in self.depths(kind))
        yield from self.rowwise

    def _kinds(self, m: int, n: int, k: int) -> Iterator[Tiling]:
        """The ways to run one size of tile, each with its depth still to be chosen."""
        area = m * n
        for warps in (4,) if area < 16_384 else (4, 8) if area == 16_384 else (8,):
            plain = Tiling(m, n, k, warps, 0, swap=m < 64 and n >= 64, tma=self.has_tma)
            yield plain
            if self.has_tma and area < 16_384:
                yield plain._replace(tma=False)
            if self.has_tma and self.tiles(m, n)[0] > self.multiprocessors:
                yield plain._replace(schedule="persistent")
        if m >= 128 and n >= 64:
            in_waves = self.tiles(m, n)[0] > self.multiprocessors
            for schedule in MODELLED if in_waves else MODELLED[:1]:
                yield Tiling(m, n, k, 8, 0, schedule=schedule)
