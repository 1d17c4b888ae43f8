"""The unsorted layer for FP8 weights. Each program quantises the rows that it reads, for itself.

A thread takes one run of 16 along K, in each of a program's columns. In the second launch, the rows of a
token's choices lie end to end as one K.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tiletune.kernels.common.chaining import chain_options, let_next_start, wait_for_previous
from tiletune.kernels.common.launching import loads_together
from tiletune.kernels.common.numerics import narrow, widen
from tiletune.kernels.common.step import Step
from tiletune.kernels.epilogue.device import activate, gated
from tiletune.kernels.experts.layer import Layer
from tiletune.kernels.experts.unsorted import bias_strides
from tiletune.kernels.formats.device import largest_bits, narrow_to_fp8, over_scale, scale_for, widen_fp8
from tiletune.kernels.formats.fp8 import FP8
from tiletune.kernels.formats.rows import for_kernel
from tiletune.kernels.gemm.device.rowwise_fp8 import (
    RUN,
    columns_from,
    load_columns,
    load_runs,
    next_step,
    prefetch_columns,
    sum_runs,
)
from tiletune.kernels.gemm.device.schedule import divide
from tiletune.kernels.gemm.device.types import Matrix
from tiletune.kernels.gemm.launch.rowwise import wave_columns
from tiletune.kernels.gemm.launch.variants import at_compile_time
from tiletune.kernels.gemm.schedules import FP8_STEP

_BLOCK = tl.constexpr(FP8_STEP)


class Launch(NamedTuple):
    """What one launch knows at compile time. Its weights are [experts, n, k], twice as tall under a gate."""

    experts: int
    top_k: int
    n: int
    k: int
    block_n: int
    block_k: int
    chained: bool
    prefetches: bool
    quantizes: bool
    scale_n: int  # how many rows share a scale; 0 for all
    scale_k: int
    w_0: int  # strides
    w_1: int
    w_2: int
    scales_0: int
    scales_1: int
    scales_2: int
    bias_0: int
    bias_1: int


@triton.jit
def _load(
    weights: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    starts: tl.tensor,
    inside: tl.tensor,
    rows: tl.tuple,
    SHARE_SCALES: tl.constexpr,
    L: Launch,
) -> tl.tuple:
    own = Matrix(weights + expert * L.w_0, L.w_2, L.w_1)
    own_scales = Matrix(scales + expert * L.scales_0, L.scales_2, L.scales_1)
    return load_columns(own, own_scales, starts, inside, rows, L.scale_k, L.scale_n, SHARE_SCALES)


@triton.jit
def _as_multiplied(values: tl.tensor, FP8_TYPE: tl.constexpr, L: Launch) -> tl.tensor:
    wide = widen(values)
    if L.quantizes:
        blocks = wide.reshape(values.numel // _BLOCK, _BLOCK)
        scale = scale_for(largest_bits(blocks, 1))[:, None]
        rounded = widen_fp8(narrow_to_fp8(over_scale(blocks, scale), FP8_TYPE))
        wide = (widen(rounded) * scale).reshape(values.shape)
    return wide


@triton.jit(do_not_specialize=["slots", "wave"])
def _up_fp8(
    x: tl.tensor,
    gate_up: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    inner: tl.tensor,
    slots: tl.tensor,
    wave: tl.tensor,
    x_0: tl.tensor,
    x_1: tl.tensor,
    L: Launch,
    SIDES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """SIDES is 2 under a gate. Slots come first in the grid, so those of one expert share its reads."""
    let_next_start(L.chained)
    across, slot = divide(tl.program_id(0), slots)
    expert = tl.load(ids + slot).to(tl.int64)
    if (expert >= 0) & (expert < L.experts):
        own, values = (
            columns_from(across * L.block_n, L.n, L.block_n),
            x + (slot // L.top_k).to(tl.int64) * x_0,
        )
        step, apart = (2, 1) if INTERLEAVED else (1, L.n)
        share: tl.constexpr = L.scale_n % (2 * L.block_n) == 0 and (INTERLEAVED or L.n % L.block_n == 0)
        acc = tl.zeros((L.block_k // RUN, SIDES * L.block_n), tl.float32)
        for at in range(0, L.k, L.block_k):
            starts = at + tl.arange(0, L.block_k // RUN) * RUN
            inside = starts < L.k
            columns = _load(gate_up, scales, expert, starts, inside, [step * row for row in own], share, L)
            if SIDES == 2:
                columns += _load(
                    gate_up, scales, expert, starts, inside, [step * row + apart for row in own], share, L
                )
            part = load_runs(values + starts.to(tl.int64) * x_1, x_1, inside)
            if L.prefetches and not INTERLEAVED:
                later, first = next_step(at, L.k, across * L.block_n, wave, L.block_k)
                for side in tl.static_range(SIDES):
                    half = Matrix(gate_up + expert * L.w_0 + side * L.n * L.w_1, 1, L.w_1)
                    prefetch_columns(half, later, later < L.k, first, L.n, L.block_n)
            acc += sum_runs(columns, _as_multiplied(part, gate_up.dtype.element_ty, L), 1.0)
        total, column = (
            tl.sum(acc, 0).reshape(SIDES, L.block_n).T,
            across * L.block_n + tl.arange(0, L.block_n),
        )
        if bias is not None:
            rows = step * tl.minimum(column, L.n - 1)[:, None] + tl.arange(0, SIDES)[None, :] * apart
            total += widen(tl.load(bias + expert * L.bias_0 + rows.to(tl.int64) * L.bias_1))
        if SIDES == 2:
            gate, up = total.split()
            result = gated(gate, up, ACTIVATION, ALPHA, LIMIT)
        else:
            result = activate(total.reshape(L.block_n), ACTIVATION)
        tl.store(inner + slot * L.n + column, narrow(result, inner.dtype.element_ty), mask=column < L.n)


@triton.jit
def _runs_at(at: tl.tensor, ids: tl.tensor, token: tl.tensor, L: Launch) -> tl.tuple:
    """Each run's slot, expert and start, and whether it exists. A choice's K is padded to whole blocks."""
    padded: tl.constexpr = (L.k + _BLOCK - 1) // _BLOCK * _BLOCK
    choice, run = divide(tl.arange(0, L.block_k // RUN) + at // RUN, padded // RUN)
    slot = token * L.top_k + choice
    expert = tl.load(ids + slot, mask=choice < L.top_k, other=-1).to(tl.int64)
    return slot, expert, run * RUN, (expert >= 0) & (expert < L.experts) & (run * RUN < L.k)


@triton.jit(do_not_specialize=["tokens"])
def _down_fp8(
    inner: tl.tensor,
    down: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    L: Launch,
) -> None:
    """The first step's weights are on their way as the launch before ends."""
    across, token = divide(tl.program_id(0), tokens)
    column = across * L.block_n + tl.arange(0, L.block_n)
    rows = columns_from(across * L.block_n, L.n, L.block_n)
    acc = tl.zeros((L.block_k // RUN, L.block_n), tl.float32)
    for at in range(0, L.top_k * ((L.k + _BLOCK - 1) // _BLOCK * _BLOCK), L.block_k):
        slot, expert, starts, inside = _runs_at(at, ids, token, L)
        columns = _load(down, scales, expert, starts, inside, rows, L.scale_n % L.block_n == 0, L)
        share = widen(tl.load(shares + slot, mask=inside, other=0.0))
        if bias is not None:
            places = bias + expert[:, None] * L.bias_0 + column.to(tl.int64)[None, :] * L.bias_1
            once = (inside & (starts == 0))[:, None] & (column < L.n)[None, :]
            acc += widen(tl.load(places, mask=once, other=0.0)) * share[:, None]
        if L.prefetches:
            _, next_expert, later, wanted = _runs_at(at + L.block_k, ids, token, L)
            own = Matrix(down + next_expert * L.w_0, 1, L.w_1)
            prefetch_columns(own, later, wanted, across * L.block_n, L.n, L.block_n)
        wait_for_previous(L.chained)
        part = load_runs(inner + slot * L.k + starts, 1, inside)
        acc += sum_runs(columns, _as_multiplied(part, down.dtype.element_ty, L), share)
    tl.store(out + token * L.n + column, narrow(tl.sum(acc, 0), out.dtype.element_ty), mask=column < L.n)


def _launch(
    layer: Layer, weights: FP8, bias: Tensor | None, n: int, knobs: Mapping[str, Any], chained: bool
) -> Any:
    sizes = weights.shape[0], layer.ids.shape[1], n, weights.shape[2]
    blocks = knobs["block_n"], max(knobs["block_k"], FP8_STEP)
    strides = *weights.values.stride(), *weights.scales.stride(), *bias_strides(bias)
    return at_compile_time(
        Launch(
            *sizes,
            *blocks,
            chained,
            wave_columns(weights, 1, knobs) is not None,
            layer.quantize_rows,
            *weights.form,
            *strides,
        )
    )


class UnsortedFp8:
    """For layers like this one, none of whose sizes is 0."""

    def __init__(self, layer: Layer, up: Mapping[str, Any], down: Mapping[str, Any], chained: bool) -> None:
        (_, hidden, width), (tokens, top_k), gate = layer.down.shape, layer.ids.shape, layer.gate
        slots, options = tokens * top_k, {"num_stages": 1} | loads_together(layer.x.device)
        self._inner, self._out = (slots, width), (tokens, hidden)
        self._inner_dtype = torch.float32 if layer.quantize_rows else layer.x.dtype
        self._up = Step(
            _up_fp8,
            slots * triton.cdiv(width, up["block_n"]),
            *(
                slots,
                wave_columns(layer.gate_up, slots, up),
                *layer.x.stride(),
                _launch(layer, layer.gate_up, layer.gate_up_bias, width, up, chained),
            ),
            *((2, *gate) if gate else (1, layer.activation or "none", False, 0.0, 0.0)),
            num_warps=up["num_warps"],
            **options,
        )
        self._down = Step(
            _down_fp8,
            tokens * triton.cdiv(hidden, down["block_n"]),
            *(tokens, _launch(layer, layer.down, layer.down_bias, hidden, down, chained)),
            num_warps=down["num_warps"],
            **options | chain_options(chained),
        )

    def run(self, layer: Layer) -> Tensor:
        x, ids, weights = layer.x, layer.ids.contiguous(), layer.weights.contiguous()
        gate_up, down = for_kernel(layer.gate_up.values), for_kernel(layer.down.values)
        inner, out = x.new_empty(self._inner, dtype=self._inner_dtype), x.new_empty(self._out)
        self._up(x, gate_up, layer.gate_up.scales, layer.gate_up_bias, ids, inner)
        self._down(inner, down, layer.down.scales, layer.down_bias, ids, weights, out)
        return out
