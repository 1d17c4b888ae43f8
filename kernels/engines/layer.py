"""The operands of a layer's two GEMMs, and what they should give.

Each GEMM has rows of its own, already quantised, so the activation between them is neither run nor timed.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl

from tiletune.autotune.declare import runtime
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Shape
from tiletune.kernels.engines.routing import Blocks, choose_experts
from tiletune.kernels.engines.schema import HEIGHTS

_BLOCK_ROWS = (1, 2, 4, *HEIGHTS, 512)  # a file may hold more than we search
_FP8_SPREAD = 48.0  # of the stored values, which leaves 9 deviations below the largest, 448
# Hopper's tensor cores add FP8 products up with this precision, 32 at a time, and round towards zero.
_FP8_SUM_STEP, _FP8_SUM_DEPTH = 2.0**-13, 32


class Operand(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor | None = None


@dataclass(frozen=True)
class Gemm:
    """`weights` are [experts, N, K]."""

    rows: Operand
    weights: Operand
    bias: torch.Tensor | None


@dataclass(frozen=True)
class Layer:
    """`blocks` and `sorted_rows`, the second GEMM's rows as TMA reads them, go by BLOCK_SIZE_M."""

    shape: Shape
    dtype: torch.dtype
    ids: torch.Tensor
    routing_weights: torch.Tensor
    up: Gemm
    down: Gemm
    blocks: Mapping[int, Blocks]
    sorted_rows: Mapping[int, Operand]

    @property
    def compute_type(self) -> tl.dtype:
        return tl.bfloat16 if self.dtype == torch.bfloat16 else tl.float16

    def blocks_of(self, block_rows: int) -> Blocks:
        if block_rows not in self.blocks:
            raise InputError(f"BLOCK_SIZE_M must be a power of two up to {_BLOCK_ROWS[-1]}, not {block_rows}")
        return self.blocks[block_rows]

    def result_of(self, gemm: Gemm, *rows: int) -> torch.Tensor:
        """By default, a row for each choice of each token."""
        sizes = *(rows or self.ids.shape), gemm.weights.values.shape[1]
        return torch.empty(sizes, dtype=self.dtype, device=self.ids.device)


class Results(NamedTuple):
    """`row_of_slot` is given where the first GEMM wrote its rows in the order of the blocks."""

    up: torch.Tensor
    down: torch.Tensor
    ids: torch.Tensor
    row_of_slot: torch.Tensor | None


def make_layer(
    shape: Shape, device: torch.device, sort: Callable[[torch.Tensor, int], Blocks], sorts_rows: bool
) -> Layer:
    ids, width, hidden = choose_experts(shape).to(device), shape["width"], shape["hidden"]
    up = _gemm(shape, device, shape["tokens"], width * (1 + shape["gated"]), hidden)
    down = _gemm(shape, device, ids.numel(), hidden, width)
    blocks = {block_rows: sort(ids, block_rows) for block_rows in _BLOCK_ROWS}
    sorted_rows = {
        block_rows: _gathered(down.rows, each.slots)
        for block_rows, each in blocks.items()
        if sorts_rows and block_rows in HEIGHTS and each.slots is not None
    }
    routing_weights = (0.5 + torch.rand(ids.shape, device=device)) / shape["top_k"]
    return Layer(
        shape, runtime.torch_dtype(shape["dtype"]), ids, routing_weights, up, down, blocks, sorted_rows
    )


def _gemm(shape: Shape, device: torch.device, m: int, n: int, k: int) -> Gemm:
    experts, dtype = shape["experts"], runtime.torch_dtype(shape["dtype"])
    bias = torch.randn(experts, n, dtype=dtype, device=device) if shape["bias"] else None

    def operand(sizes: tuple[int, ...], scale_sizes: tuple[int, ...] | None, spread: float) -> Operand:
        values = torch.randn(sizes, dtype=dtype, device=device)
        if scale_sizes is None:
            return Operand(values.mul_(spread))
        # Scales that differ widely show a kernel that takes its neighbour's.
        scales = torch.exp2(torch.rand(scale_sizes, device=device) - 0.5) * (spread / _FP8_SPREAD)
        return Operand(values.mul_(_FP8_SPREAD).to(torch.float8_e4m3fn), scales)

    across, along = (-(-size // side) for size, side in zip((n, k), shape.get("block", (1, k)), strict=True))
    scale_sizes = {"none": (None, None), "tensor": ((1,), (experts,))}
    of_rows, of_weights = scale_sizes.get(shape["fp8"], ((m, along), (experts, across, along)))
    return Gemm(operand((m, k), of_rows, 1.0), operand((experts, n, k), of_weights, k**-0.5), bias)


def _gathered(rows: Operand, slots: torch.Tensor) -> Operand:
    picked = slots.clamp(max=len(rows.values) - 1)
    values = rows.values.view(torch.uint8)[picked].view(rows.values.dtype)
    by_row = rows.scales is not None and rows.scales.dim() == 2
    return Operand(values, rows.scales[picked] if by_row and rows.scales is not None else rows.scales)


def reference(layer: Layer) -> tuple[torch.Tensor, torch.Tensor]:
    """A row for each slot, and zeros for another device's."""
    ids, block = layer.ids.flatten(), layer.shape.get("block")
    up, down = (layer.result_of(gemm, len(ids)).zero_() for gemm in (layer.up, layer.down))
    counts = torch.bincount(ids + 1).tolist()
    for expert, slots in enumerate(ids.argsort().split(counts)[1:]):
        if len(slots):
            up[slots] = _product(layer.up, expert, slots // layer.ids.shape[1], block).to(layer.dtype)
            weights = layer.routing_weights.flatten()[slots, None].float()
            down[slots] = (_product(layer.down, expert, slots, block) * weights).to(layer.dtype)
    return up, down


def _product(gemm: Gemm, expert: int, rows: torch.Tensor, block: tuple[int, int] | None) -> torch.Tensor:
    (a, a_scales), (b, b_scales) = gemm.rows, gemm.weights
    a, b = a.view(torch.uint8)[rows].view(a.dtype).float(), b[expert].float()
    if a_scales is not None and b_scales is not None:
        a_scales, b_scales = a_scales[rows] if a_scales.dim() == 2 else a_scales, b_scales[expert]
        if block:
            a_scales = a_scales.repeat_interleave(block[1], 1)[:, : a.shape[1]]
            b_scales = b_scales.repeat_interleave(block[0], 0)[: len(b)]
            b_scales = b_scales.repeat_interleave(block[1], 1)[:, : b.shape[1]]
        a, b = a * a_scales.float(), b * b_scales.float()
    return a @ b.T if gemm.bias is None else a @ b.T + gemm.bias[expert].float()


def unpack(results: Results) -> tuple[torch.Tensor, torch.Tensor]:
    """As the reference has them. Neither engine reads the rows of another device's slots."""
    up, down = (result.flatten(0, -2) for result in (results.up, results.down))
    up = up if results.row_of_slot is None else up[results.row_of_slot]
    remote = results.ids.reshape(-1, 1) < 0
    return (up.masked_fill(remote, 0), down.masked_fill(remote, 0)) if remote.any() else (up, down)


def tolerance(shape: Shape) -> float | None:
    """For FP8: two steps of bf16, to which vLLM rounds, and what the tensor cores lose in one unbroken sum.

    The sum drifts by a step at each addition, and each product loses up to one at random.
    """
    if shape["fp8"] == "none":
        return None
    length = shape["block"][1] if "block" in shape else max(shape["hidden"], shape["width"])
    return 2 * torch.finfo(torch.bfloat16).eps + _FP8_SUM_STEP * (
        length / _FP8_SUM_DEPTH + 2 * math.sqrt(length)
    )


def flops(shape: Shape) -> float:
    return 2.0 * _slots(shape) * _weights_of_an_expert(shape)


def moved_bytes(shape: Shape) -> float:
    """The weights of the experts that are chosen, each GEMM's rows, and the results."""
    ids, size = choose_experts(shape), 2 if shape["fp8"] == "none" else 1
    width, hidden, slots = shape["width"], shape["hidden"], int((ids >= 0).sum())
    weights = len(ids[ids >= 0].unique()) * _weights_of_an_expert(shape)
    read = weights + shape["tokens"] * hidden + slots * width
    return size * read + 2.0 * slots * (width * (1 + shape["gated"]) + hidden)


def _slots(shape: Shape) -> int:
    return int((choose_experts(shape) >= 0).sum())


def _weights_of_an_expert(shape: Shape) -> int:
    return (2 + shape["gated"]) * shape["width"] * shape["hidden"]
