"""The unsorted layer for MXFP4 weights, in the way of the GEMM's `direct` schedule. It needs a tested Gluon.

A program of the first launch makes a few columns of one slot's gated row. In one of the second, the warps
share out a token's choices as well as K, so the weighted sum needs no third.
"""

from collections.abc import Mapping
from typing import Any

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tiletune.kernels.common.chaining import chain_options, let_next_start, wait_for_previous
from tiletune.kernels.common.step import Step
from tiletune.kernels.epilogue.device import activate, gated
from tiletune.kernels.experts.layer import Layer
from tiletune.kernels.experts.unsorted import bias_strides
from tiletune.kernels.formats.mxfp4_layout import STRIP
from tiletune.kernels.gemm.device.mxfp4.warps import Weights, add_warps, grid, multiply, strips_of
from tiletune.kernels.gemm.device.schedule import divide
from tiletune.kernels.gemm.device.specialised.warpgroup import indices
from tiletune.kernels.gemm.launch.mxfp4 import direct_options, direct_tile

_PREFETCH = gl.constexpr(
    "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }"
)


@gluon.jit
def _places(sums: gl.tensor, column: gl.tensor, END: gl.constexpr) -> gl.tuple:
    """The columns of `sums`, and which of its elements are results: those in the first of its eight rows."""
    layout: gl.constexpr = sums.type.layout
    rows, columns = indices(0, column, 8, sums.shape[1], layout)
    columns = columns[None, :] + rows[:, None] * 0
    return columns, (rows[:, None] == 0) & (columns < END)


@gluon.jit(do_not_specialize=["slots"])
def _up_mxfp4(
    x: gl.tensor,
    codes: gl.tensor,
    scales: gl.tensor,
    bias: gl.tensor,
    ids: gl.tensor,
    inner: gl.tensor,
    slots: gl.tensor,
    x_0: gl.tensor,
    codes_0: gl.tensor,
    scales_0: gl.tensor,
    bias_0: gl.tensor,
    bias_1: gl.tensor,
    EXPERTS: gl.constexpr,
    TOP_K: gl.constexpr,
    HIDDEN: gl.constexpr,
    WIDTH: gl.constexpr,
    STRIPS: gl.constexpr,
    DEPTH: gl.constexpr,
    CHAINED: gl.constexpr,
    SIDES: gl.constexpr,
    ACTIVATION: gl.constexpr,
    INTERLEAVED: gl.constexpr,
    ALPHA: gl.constexpr,
    LIMIT: gl.constexpr,
) -> None:
    """SIDES is 2 under a gate. Slots come first in the grid, so those of one expert share its reads."""
    apart: gl.constexpr = SIDES == 2 and not INTERLEAVED
    let_next_start(CHAINED)
    across, slot = divide(gl.program_id(0), slots)
    expert = gl.load(ids + slot).to(gl.int64)
    if (expert >= 0) & (expert < EXPERTS):
        column, thread = across * (16 * STRIPS // SIDES), grid(1)[1]
        atom = strips_of(column, WIDTH, STRIPS, SIDES, apart) * ((HIDDEN + 63) // 64)
        weights = Weights(
            codes + expert * codes_0 + atom * 512, scales + expert * scales_0 + atom * 32, HIDDEN
        )
        row, end = x + (slot // TOP_K).to(gl.int64) * x_0, gl.where(thread % 32 < 4, HIDDEN, 0)
        sides = add_warps(
            multiply(weights, (row,), (end,), HIDDEN, gl.num_warps(), DEPTH, HIDDEN % 64 > 0), SIDES, apart
        )
        columns, inside = _places(sides[0], column, WIDTH)
        if bias is not None:
            added: gl.tuple = ()
            for side in gl.static_range(SIDES):
                own = (2 * columns + side if INTERLEAVED else columns + side * WIDTH).to(gl.int64)
                added += (
                    sides[side] + gl.load(bias + expert * bias_0 + own * bias_1, inside).to(gl.float32),
                )
            sides = added
        if SIDES == 2:
            result = gated(sides[0], sides[1], ACTIVATION, ALPHA, LIMIT)
        else:
            result = activate(sides[0], ACTIVATION)
        gl.store(inner + slot * WIDTH + columns, result.to(gl.bfloat16), inside)


@gluon.jit(do_not_specialize=["tokens"])
def _down_mxfp4(
    inner: gl.tensor,
    codes: gl.tensor,
    scales: gl.tensor,
    bias: gl.tensor,
    ids: gl.tensor,
    shares: gl.tensor,
    out: gl.tensor,
    tokens: gl.tensor,
    codes_0: gl.tensor,
    scales_0: gl.tensor,
    bias_0: gl.tensor,
    bias_1: gl.tensor,
    EXPERTS: gl.constexpr,
    TOP_K: gl.constexpr,
    HIDDEN: gl.constexpr,
    WIDTH: gl.constexpr,
    STRIPS: gl.constexpr,
    DEPTH: gl.constexpr,
    CHAINED: gl.constexpr,
    WARPS: gl.constexpr,
) -> None:
    """WARPS take each choice. The weights are asked for while the launch before is ending."""
    atoms: gl.constexpr = (WIDTH + 63) // 64
    across, token = divide(gl.program_id(0), tokens)
    column, thread = across * (16 * STRIPS), grid(1)[1]
    strip, choice = strips_of(column, HIDDEN, STRIPS, 1, False), thread // (32 * WARPS)
    slot = token * TOP_K + choice
    expert = gl.load(ids + slot, choice < TOP_K, -1).to(gl.int64)
    here = (expert >= 0) & (expert < EXPERTS)
    share = gl.load(shares + slot, here, 0.0).to(gl.float32)
    codes, scales = (
        codes + expert * codes_0 + strip * (atoms * 512),
        scales + expert * scales_0 + strip * (atoms * 32),
    )
    leads = here & (thread % (32 * WARPS) < 32)
    if CHAINED:
        _prefetch(codes, gl.where(leads & (thread % 32 == 0), atoms * 512, 0))
        _prefetch(scales, gl.where(leads & (thread % 32 == 0), atoms * 32, 0))
    even, odd = 0.0, 0.0
    if bias is not None:  # a choice's first warp adds it, where it holds the first row's sums
        own = strip * 16 + thread % 32 // 4 * 2
        even = gl.load(bias + expert * bias_0 + own * bias_1, leads & (own < HIDDEN), 0.0).to(gl.float32)
        odd = gl.load(bias + expert * bias_0 + (own + 1) * bias_1, leads & (own + 1 < HIDDEN), 0.0).to(
            gl.float32
        )
    wait_for_previous(CHAINED)
    k = gl.where(here, WIDTH, 0)
    rows, ends = (inner + slot * WIDTH,), (gl.where(thread % 32 < 4, k, 0),)
    sums = multiply(Weights(codes, scales, k), rows, ends, WIDTH, WARPS, DEPTH, WIDTH % 64 > 0)
    total = add_warps(((sums[0] + even) * share, sums[1], (sums[2] + odd) * share, sums[3]), 1, False)[0]
    columns, inside = _places(total, column, HIDDEN)
    gl.store(out + token * HIDDEN + columns, total.to(gl.bfloat16), inside)


@gluon.jit
def _prefetch(pointers: gl.tensor, size: gl.tensor) -> None:
    gl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [pointers.to(gl.int64), size], gl.int32, False, 1)


def _strides(weights: Any, bias: Tensor | None) -> tuple[int, ...]:
    return weights.values.stride(0), weights.scales.stride(0), *bias_strides(bias)


class UnsortedMxfp4:
    """For layers like this one, none of whose sizes is 0. The second GEMM's `num_warps` are each choice's."""

    def __init__(self, layer: Layer, up: Mapping[str, Any], down: Mapping[str, Any], chained: bool) -> None:
        (experts, hidden, width), (tokens, top_k), gate = layer.down.shape, layer.ids.shape, layer.gate
        sizes, slots = (experts, top_k, hidden, width), tokens * top_k
        self._inner, self._out = (slots, width), (tokens, hidden)
        strips, depth = direct_tile(up["block_n"], up["block_k"], up["num_warps"], gate)
        self._up = Step(
            _up_mxfp4,
            slots * triton.cdiv(layer.gate_up.shape[1], STRIP * strips),
            *(slots, layer.x.stride(0), *_strides(layer.gate_up, layer.gate_up_bias)),
            *(*sizes, strips, depth, chained),
            *((2, *gate) if gate else (1, layer.activation or "none", False, 0.0, 0.0)),
            **direct_options(strips, depth, 8, up["num_warps"]),
        )
        choices = triton.next_power_of_2(top_k)
        warps = min(down["num_warps"], 16 // choices)
        strips, depth = direct_tile(down["block_n"], down["block_k"], warps, None)
        self._down = Step(
            _down_mxfp4,
            tokens * triton.cdiv(hidden, STRIP * strips),
            *(tokens, *_strides(layer.down, layer.down_bias)),
            *(*sizes, strips, depth, chained, warps),
            **direct_options(strips, depth, 8, warps * choices) | chain_options(chained),
        )

    def run(self, layer: Layer) -> Tensor:
        x, ids, weights = layer.x, layer.ids.contiguous(), layer.weights.contiguous()
        up, down, inner = layer.gate_up, layer.down, x.new_empty(self._inner)
        self._up(x, up.values, up.scales, layer.gate_up_bias, ids, inner)
        self._down(
            inner, down.values, down.scales, layer.down_bias, ids, weights, out := x.new_empty(self._out)
        )
        return out
