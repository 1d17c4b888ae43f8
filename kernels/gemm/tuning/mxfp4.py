"""Candidates for MXFP4 weights on Hopper, ranked by a small model of the two kernels that decode them.

Its rates were fitted on an H200. With up to about a hundred rows, both kernels wait mostly for
instructions to issue.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from tiletune.autotune.values.dtypes import itemsize
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device
from tiletune.kernels.gemm.schedules import MOST_GROUPS, SCHEDULES, Knobs, is_legal
from tiletune.kernels.gemm.schema import SPACE
from tiletune.kernels.gemm.tuning.model import bytes_of, sizes_of

_SHARED_BYTES = 232_448 - 2048  # less the barriers, and what aligning takes
_SHORTLIST_WITHIN, _SHORTLIST = 1.25, 20
_CACHED_BYTES = 16 << 20  # of A, that stay in L2 as the weights stream through
_MEMORY_BYTES = 4.3e6  # in a microsecond


def part_of(block_m: int) -> int:
    """The staged kernel takes a tile's rows in parts of this many, and skips the empty ones."""
    return min(block_m, max(32, block_m // 4))


def most_stages(block_m: int, block_n: int, block_k: int, staging_bytes: int) -> int:
    """That fit, where each warpgroup needs `staging_bytes` for each row of a part."""
    room = _SHARED_BYTES - block_n // 64 * part_of(block_m) * staging_bytes
    return max(1, room // (2 * block_m * block_k + block_n * block_k * 17 // 32))


def direct_registers(strips: int, depth: int, block_m: int) -> int:
    """What a thread of the direct kernel needs, with `depth` atoms of each strip in flight."""
    needed = 18 + 5 * strips * depth + 6 * depth + 6 * strips
    if block_m == 16:
        needed = max(needed, 20 + (5 * strips + 14) * max(depth // 2, 1) + 10 * strips)
    return math.ceil(needed / 8) * 8


def _atom_us(height: int, warpgroups: int, atoms: int, is_two_products: bool) -> float:
    """Of the staged kernel, with `atoms` in a step. Busy tensor cores leave a scheduler 0.4 of its slots."""
    tensor = 2 * height * warpgroups
    instructions = warpgroups * (74 + 26 / atoms + 20 * is_two_products)
    lone = 330 + tensor / warpgroups  # a warpgroup decodes, and then waits for its products
    return max(tensor + max(0, instructions - 0.4 * tensor) / 0.7, lone) / 1720


class _Work:
    def __init__(self, shape: Shape, device: Device) -> None:
        sizes = sizes_of(shape) or [(1, 1, 1)]
        self.rows, (_, self.n, self.k) = [m for m, _, _ in sizes], sizes[0]
        self.memory_us = bytes_of(shape, sizes) / _MEMORY_BYTES
        self.multiprocessors, self.out_size = device.multiprocessors or 1, itemsize(shape["out_dtype"])

    def direct(self) -> Iterator[Knobs]:
        for m, n, warps, depth in itertools.product((8, 16), (16, 32, 64), (2, 4, 8), (1, 2, 4)):
            if 32 <= n * depth <= 128 and (m == 8 or (depth > 1 and max(self.rows) > 8)):
                yield Knobs(m, n, 64 * warps * depth, 1, warps, 1, 8, swap=True, schedule="direct")

    def deepest(self, block_m: int, block_n: int, block_k: int) -> int:
        most = most_stages(block_m, block_n, block_k, 128 * self.out_size)
        return max((stages for stages in SPACE["num_stages"] if stages <= most), default=1)

    def holding(self, base: Knobs, given: Mapping[str, Any]) -> Knobs:
        t = base._replace(**given)
        if t.schedule == "staged" and "num_stages" not in given and min(t.block_m, t.block_n, t.block_k) > 0:
            return t._replace(num_stages=max(2, self.deepest(t.block_m, t.block_n, t.block_k)))
        return t

    def staged(self) -> Iterator[Knobs]:
        band = 64 if 2 * sum(self.rows) * self.k <= _CACHED_BYTES else 8
        for m, n in SCHEDULES["staged"].tiles:
            for k in (64, 128) if m > 32 else (128, 256):
                stages = self.deepest(m, n, k)
                tiles = sum(math.ceil(rows / m) for rows in self.rows) * math.ceil(self.n / n)
                left = tiles % self.multiprocessors
                fills = min(self.multiprocessors // left, self.k / k / 2) if left else 1
                for split in (s for s in (1, 2, 3, 4, 6, 8) if stages >= 3 and (s == 1 or s <= fills)):
                    yield Knobs(m, n, k, split, 4, stages, band, swap=True, tma=True, schedule="staged")

    def _direct_us(self, t: Knobs) -> float:
        strips, depth = t.block_n // 16, max(1, t.block_k // (64 * t.num_warps))
        atoms, eights = self.k / 64 / t.num_warps, sum(math.ceil(m / 8) for m in self.rows)
        row_tiles = sum(math.ceil(m / t.block_m) for m in self.rows)
        tall = eights / row_tiles - 1  # the share of tiles that have over eight rows
        steps = math.ceil(atoms / depth) * (1 + tall * (depth > 1))
        each = (
            140 + 20 * steps + atoms * (6 + 60 * strips + tall * (10 + 14 * strips))
        )  # a warp's instructions
        sharing = math.ceil(row_tiles * math.ceil(self.n / t.block_n) / self.multiprocessors)
        room = max(1, 2048 // (direct_registers(strips, depth, t.block_m) * t.num_warps))
        waves = 1 if sharing <= room else sharing / room + 1  # the last is seldom full, and takes as long
        waiting_us = waves * (0.34 * steps + each / 470)
        ends_us = 5.3 + each / 3000 + 0.1 * strips  # long programs leave the device half empty at the end
        return ends_us + math.hypot(sharing * t.num_warps * each / 8000, waiting_us, self.memory_us)

    def _staged_us(self, t: Knobs) -> float:
        part, across = part_of(t.block_m), math.ceil(self.n / t.block_n)
        counts = [divmod(m, t.block_m) for m in self.rows]
        heights = {t.block_m: sum(whole for whole, _ in counts)}
        for height in (math.ceil(rest / part) * part for _, rest in counts if rest):
            heights[height] = heights.get(height, 0) + 1
        atoms = math.ceil(self.k / t.block_k) * t.block_k / 64
        tile_us = {
            height: 0.8 + atoms * _atom_us(height, t.block_n // 64, t.block_k // 64, height == 3 * part)
            for height, count in heights.items()
            if count
        }
        tiles = sum(heights.values()) * across
        mean_us = sum(heights[h] * us for h, us in tile_us.items()) * across / tiles
        waves, left = divmod(tiles, self.multiprocessors)
        slices = min(t.split_k, self.multiprocessors // left) if left else 1
        if slices > 1:
            busy_us = (waves + 1 / slices) * max(tile_us.values()) + 2 + slices * max(tile_us) / part * 0.35
        else:
            busy_us = max(mean_us * (waves + bool(left)), *tile_us.values())
        busy_us *= 1 + 1.2 / t.num_stages**2  # in a short ring, the warpgroups wait for each other
        return 8.0 + (busy_us**8 + self.memory_us**8) ** (1 / 8)

    def estimate_us(self, t: Knobs) -> float:
        return self._direct_us(t) if t.schedule == "direct" else self._staged_us(t)


def ranked(shape: Shape, device: Device, given: Mapping[str, Any]) -> list[Config]:
    """Best first, each changed to hold the knobs `given`. Empty where neither kernel suits."""
    if shape.get("format") != "mxfp4" or shape["dtype"] != "bf16":
        return []
    if "schedule" in given:
        schedules = [given["schedule"]]
    elif (
        device.arch != "sm_90"
        or shape["layout"] != "nt"
        or shape.get("groups", 1) > MOST_GROUPS
        or given.keys() - {"band"}
    ):
        return []
    else:
        schedules = ["direct", "staged"][: 1 + (shape["n"] * itemsize(shape["out_dtype"]) % 16 == 0)]
    work = _Work(shape, device)
    bases = [t for t in (*work.direct(), *work.staged()) if t.schedule in schedules]
    legal = {t: None for base in bases if is_legal((t := work.holding(base, given))._asdict(), shape)}
    timed = sorted((work.estimate_us(t), t) for t in legal)
    likely = [t for us, t in timed if us <= _SHORTLIST_WITHIN * timed[0][0]][:_SHORTLIST]
    return [Config((knob, getattr(t, knob)) for knob in SPACE) for t in likely]
