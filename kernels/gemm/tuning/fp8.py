"""The cost model where the weights are FP8. A step of 128 moves the bytes of a 16-bit step of 64."""

from collections.abc import Iterator

from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.records import Device
from tiletune.kernels.gemm.schedules import FP8_STEP, MODELLED, SPECIALISED, is_legal
from tiletune.kernels.gemm.tuning.model import Tiling, Work

_WAVES = tuple(
    Tiling(128, block_n, FP8_STEP, 8, stages, schedule=schedule)
    for block_n, stages in ((256, 4), (128, 6))
    for schedule in MODELLED
)
# Beside the Gluon kernel, only small tiles of the portable one can win.
_BESIDE_DEFAULTS = (
    *(Tiling(16, 64, 128, 4, stages, swap=True, tma=stages > 4) for stages in (4, 6)),
    Tiling(16, 128, 128, 4, 4, swap=True),
    Tiling(32, 64, 128, 4, 6, swap=True),
    Tiling(64, 32, 128, 4, 8),
)
_ON_TENSOR_CORES = tuple(
    Tiling(1, 16, 256 * warps, warps, 1, schedule="rowwise", tma=False) for warps in (1, 2, 4, 8)
)
_SHORT_K = 1024  # below it, a warp without the tensor cores has too few weights in flight
_SHARED_BESIDE_STAGES = 1024
_MEET_US_FOR_A_COLUMN = 0.06
_LONE_STEP_US = 0.24  # of a tiled program that has its multiprocessor to itself


class Fp8Work(Work):
    # Columns, step along K and warps: 128 weights for each thread, which dwarf its search for a group.
    rowwise = tuple(
        Tiling(1, *sides, num_stages=1, schedule="rowwise", tma=False)
        for sides in ((8, 256, 1), (8, 512, 1), (4, 1024, 1), (4, 2048, 2), (8, 2048, 4))
    )
    defaults = (
        Tiling(16, 64, 128, 4, 4, swap=True),
        Tiling(16, 64, 128, 4, 10, swap=True),
        Tiling(32, 128, 128, 4, 3, swap=True),
        Tiling(64, 64, 128, 4, 6),
        Tiling(64, 128, 128, 4, 3),
        Tiling(128, 128, 128, 8, 3),
        *_WAVES,
        Tiling(64, 128, 64, 4, 3),
        Tiling(64, 64, 32, 4, 3),
        Tiling(32, 32, 32, 4, 2),
    )

    drift = {"persistent": 1.02, "dealt": 1.05, "lockstep": 1.02}  # noqa: RUF012

    def __init__(self, shape: Shape, device: Device) -> None:
        super().__init__(shape, device)
        self.defaults = tuple(map(self._swapped, self.defaults))
        self.specialises &= shape["layout"] == "nt"
        if self.specialises and shape["k"] < _SHORT_K:
            self.rowwise = (_ON_TENSOR_CORES[0]._replace(num_stages=2),)
        self._shape = shape
        self._rows_for_a_group = (shape["m"] - 1) / shape.get("groups", 1)

    def estimate_us(self, t: Tiling, split: int) -> float:
        if t.schedule == "rowwise":  # rows that share a group each read and convert its weights
            slowed = max(0.0, self._rows_for_a_group - 0.25)
        else:  # a tiled program that has few steps is mostly waiting for its first
            slowed = 0.4 / max(2, self.largest[2] / FP8_STEP) ** 2 if t.schedule == "tiled" else 0.0
        if "groups" in self._shape and 1 < t.block_m < 2 * self._rows_for_a_group < 4 * t.block_m < 256:
            slowed += 0.04  # groups are seldom even, so many of them would take a second tile
        meet_us = _MEET_US_FOR_A_COLUMN * t.block_n if split > 1 and t.schedule in SPECIALISED else 0.0
        return super().estimate_us(t, split) * (1 + slowed) + meet_us

    def _swapped(self, t: Tiling) -> Tiling:
        """Weights that must be widened stay in registers only as the left operand."""
        return (
            t._replace(swap=True)
            if self.a_size > 1 and t.block_n >= 64 and t.schedule not in SPECIALISED
            else t
        )

    def fits(self, t: Tiling, programs: int = 1) -> bool:
        if t.schedule in SPECIALISED:
            stage_bytes, staging_bytes = self.stage_bytes(t) + 4 * t.block_m, t.block_m * t.block_n
            needed = t.num_stages * stage_bytes + staging_bytes + _SHARED_BESIDE_STAGES
            return self.specialises and is_legal(t._asdict(), self._shape) and needed <= self.shared_bytes
        return super().fits(t, programs)

    def math_us(self, t: Tiling) -> float:
        """Scaling each step costs the portable kernel far more: its tensor cores wait meanwhile."""
        if t.schedule in SPECIALISED:
            return 1.1 * super().math_us(t)
        is_alone = self.tiles(t.block_m, t.block_n)[0] <= self.multiprocessors
        return max(1.6 * super().math_us(t) * (FP8_STEP / t.block_k) ** 0.5, _LONE_STEP_US * is_alone)

    def rowwise_instructions(self, t: Tiling) -> float:
        return 1.5 * t.block_n if t.block_n > 8 else 2.5 + 2.9 * t.block_n

    def rowwise_us(self, t: Tiling) -> float:
        """A step that was prefetched does not wait for memory."""
        later_steps = max(self.largest[2] - 1, 0) // t.block_k
        return super().rowwise_us(t) - (0.28 * later_steps if t.num_stages > 1 else 0.0)

    def tilings(self) -> Iterator[Tiling]:
        if self.specialises:
            yield from (*self.defaults, *_BESIDE_DEFAULTS, *Fp8Work.rowwise, *_ON_TENSOR_CORES)
            yield from (t._replace(num_stages=2) for t in (*Fp8Work.rowwise, *_ON_TENSOR_CORES))
            return
        for t in super().tilings():
            if t.schedule == "rowwise" or (t.schedule not in SPECIALISED and t.block_k <= FP8_STEP):
                yield self._swapped(t)
