"""Quantising rows to FP8 in one launch."""

import math
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from tiletune.autotune.declare.runtime import describe
from tiletune.kernels.common.chaining import chain_options, let_next_start, wait_for_previous
from tiletune.kernels.common.checks import FLOATS, check_tensor
from tiletune.kernels.common.launching import on_device
from tiletune.kernels.common.numerics import widen
from tiletune.kernels.common.operators import kernel_operator, needs_operator
from tiletune.kernels.common.step import Step
from tiletune.kernels.formats import device
from tiletune.kernels.formats.device import magnitude_bits, narrow_to_fp8, scale_for
from tiletune.kernels.formats.fields import count_blocks

E4M3 = torch.float8_e4m3fn
LARGEST, LEAST_SCALE = device.LARGEST.value, torch.finfo(torch.float32).tiny
Chain = Literal["none", "after", "beside"]  # the launch before
_ELEMENTS, _WIDEST = 2048, 4096  # that a program holds, and of one block


def has_fp8(place: torch.device) -> bool:
    """Whether Triton has the type there. An MI300's own FP8 has another bias."""
    described = describe(place)
    return not described.simulated and described.arch.startswith("sm_") and int(described.arch[3:]) >= 89


def for_kernel(values: Tensor) -> Tensor:
    """FP8 values as the device's kernels take them."""
    return values.view(torch.uint8) if values.dtype == E4M3 and not has_fp8(values.device) else values


@triton.jit(do_not_specialize=["count"])
def _quantize(
    x: tl.tensor,
    index: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    x_0: tl.tensor,
    x_1: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHAIN: tl.constexpr,
) -> None:
    """A program takes HEIGHT of the `count` blocks. One that is wider than WIDTH is read twice."""
    wait_for_previous(CHAIN == "after")
    let_next_start(CHAIN != "none")
    across: tl.constexpr = (K + BLOCK - 1) // BLOCK
    block = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    row, first = block // across, block % across * BLOCK
    source = row if index is None else tl.load(index + row, mask=block < count, other=0).to(tl.int64)
    length = tl.where(block < count, tl.minimum(K - first, BLOCK), 0)[:, None]
    place = tl.arange(0, WIDTH)[None, :]
    reads = x + (source * x_0 + first * x_1)[:, None]
    start = widen(tl.load(reads + place.to(tl.int64) * x_1, mask=place < length, other=0.0))
    largest = magnitude_bits(start)
    for at in range(WIDTH, BLOCK, WIDTH):
        more = tl.load(reads + (at + place).to(tl.int64) * x_1, mask=at + place < length, other=0.0)
        largest = tl.maximum(largest, magnitude_bits(widen(more)))
    scale = scale_for(tl.max(largest, 1))
    tl.store(scales + block, scale, mask=block < count)
    writes = values + (row * K + first)[:, None] + place
    dtype: tl.constexpr = values.dtype.element_ty
    tl.store(writes, narrow_to_fp8(tl.div_rn(start, scale[:, None]), dtype), mask=place < length)
    for at in range(WIDTH, BLOCK, WIDTH):
        more = tl.load(reads + (at + place).to(tl.int64) * x_1, mask=at + place < length, other=0.0)
        narrow = narrow_to_fp8(tl.div_rn(widen(more), scale[:, None]), dtype)
        tl.store(writes + at, narrow, mask=at + place < length)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        wait_for_previous(
            CHAIN == "beside"
        )  # so that the next launch, in waiting for this one, waits for both


class QuantizeRows:
    """For matrices like `x`, on the current device. It makes `rows` rows: those of `x`, or of an index."""

    def __init__(self, x: Tensor, rows: int, block: int | None, chain: Chain = "none") -> None:
        k = x.shape[1]
        self._sizes, self._scales = (rows, k), count_blocks((rows, k), (1, block))
        block = max(min(block or k, k), 1)
        width = min(triton.next_power_of_2(block), _WIDEST)
        height, count = max(_ELEMENTS // width, 1), math.prod(self._scales)
        fixed = count, *x.stride(), k, block, height, width, chain
        self._step = Step(
            _quantize, triton.cdiv(count, height) if k else 0, *fixed, **chain_options(chain != "none")
        )
        self._dtype = E4M3 if has_fp8(x.device) else torch.uint8

    def allocate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scales = x.new_empty if self._sizes[1] else x.new_ones
        return x.new_empty(self._sizes, dtype=self._dtype), scales(self._scales, dtype=torch.float32)

    def __call__(
        self, x: Tensor, index: Tensor | None = None, into: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """One that runs beside a launch must `allocate` before it, or might be given that one's scratch."""
        values, scales = into or self.allocate(x)
        self._step(x, index, values, scales)
        return values if self._dtype == E4M3 else values.view(E4M3), scales


def _results(x: Tensor, block: int | None) -> tuple[Tensor, Tensor]:
    scales = count_blocks(x.shape, (1, block))
    return x.new_empty(x.shape, dtype=E4M3), x.new_empty(scales, dtype=torch.float32)


def _launch(x: Tensor, block: int | None) -> tuple[Tensor, Tensor]:
    check_tensor("x", x, FLOATS)
    with on_device(x.device):
        return QuantizeRows(x, x.shape[0], block)(x)


_operator = kernel_operator("tiletune::quantize_rows", result=_results)(_launch)


def quantize_rows(x: Tensor, block: int | None) -> tuple[Tensor, Tensor]:
    """Values and scales, for blocks along the last dimension."""
    values, scales = (_operator if needs_operator(x) else _launch)(x.flatten(0, -2), block)
    return values.view(x.shape), scales.unflatten(0, x.shape[:-1])
