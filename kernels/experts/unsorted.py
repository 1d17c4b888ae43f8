"""The layer for a few tokens, in two launches that go straight from the ids to the weights.

Like the GEMM's `rowwise` schedule they do without the tensor cores: thousands of small programs share the
weights out evenly, and each thread sums the 16 bytes that it loads at a time. The first launch makes each
slot's gated row. A program of the second takes all of a token's choices at once, so the weighted sum needs no
third.
"""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tiletune.kernels.common.chaining import chain_options, let_next_start, wait_for_previous
from tiletune.kernels.common.launching import loads_together
from tiletune.kernels.common.numerics import narrow, widen
from tiletune.kernels.common.step import Step
from tiletune.kernels.epilogue.device import activate, gated
from tiletune.kernels.experts.layer import Layer
from tiletune.kernels.gemm.device.schedule import divide


@triton.jit
def _products(weights: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Summed over each 16 bytes of the last of three dimensions."""
    vector: tl.constexpr = 128 // weights.dtype.primitive_bitwidth
    products = widen(weights) * widen(values)
    return tl.sum(products.reshape(weights.shape[0], weights.shape[1], weights.shape[2] // vector, vector), 3)


@triton.jit(do_not_specialize=["slots"])
def _up_unsorted(
    x: tl.tensor,
    gate_up: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    inner: tl.tensor,
    slots: tl.tensor,
    x_0: tl.tensor,
    x_1: tl.tensor,
    w_0: tl.tensor,
    w_1: tl.tensor,
    w_2: tl.tensor,
    bias_0: tl.tensor,
    bias_1: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
    SIDES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """SIDES is 2 under a gate. Slots come first in the grid, so those of one expert share its reads."""
    let_next_start(CHAINED)
    across, slot = divide(tl.program_id(0), slots)
    expert = tl.load(ids + slot).to(tl.int64)
    if (expert >= 0) & (expert < EXPERTS):
        column = across * BLOCK_N + tl.arange(0, BLOCK_N)
        own, side = tl.minimum(column, WIDTH - 1).to(tl.int64)[:, None], tl.arange(0, SIDES)[None, :]
        row = 2 * own + side if INTERLEAVED else own + side * WIDTH
        depth = tl.arange(0, BLOCK_K)[None, None, :]
        weights = gate_up + expert * w_0 + row[:, :, None] * w_1 + depth.to(tl.int64) * w_2
        values = x + (slot // TOP_K).to(tl.int64) * x_0 + depth.to(tl.int64) * x_1
        total = tl.zeros((BLOCK_N, SIDES), tl.float32)
        if bias is not None:
            total = widen(tl.load(bias + expert * bias_0 + row * bias_1))
        acc = tl.zeros((BLOCK_N, SIDES, BLOCK_K * x.dtype.element_ty.primitive_bitwidth // 128), tl.float32)
        for at in range(0, HIDDEN, BLOCK_K):
            block = tl.load(weights + tl.cast(at, tl.int64) * w_2, mask=depth < HIDDEN - at, other=0.0)
            acc += _products(
                block, tl.load(values + tl.cast(at, tl.int64) * x_1, mask=depth < HIDDEN - at, other=0.0)
            )
        total += tl.sum(acc, 2)
        if SIDES == 2:
            gate, up = total.split()
            result = gated(gate, up, ACTIVATION, ALPHA, LIMIT)
        else:
            result = activate(total.reshape(BLOCK_N), ACTIVATION)
        tl.store(inner + slot * WIDTH + column, narrow(result, inner.dtype.element_ty), mask=column < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _down_unsorted(
    inner: tl.tensor,
    down: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    w_0: tl.tensor,
    w_1: tl.tensor,
    w_2: tl.tensor,
    bias_0: tl.tensor,
    bias_1: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    """The weights are loaded a step ahead, so the first are on their way as the launch before ends."""
    across, token = divide(tl.program_id(0), tokens)
    column, choice = across * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, CHOICES)[:, None]
    row, slot = tl.minimum(column, HIDDEN - 1).to(tl.int64)[None, :], token * TOP_K + choice
    expert = tl.load(ids + slot, mask=choice < TOP_K, other=-1).to(tl.int64)
    here = (expert >= 0) & (expert < EXPERTS)
    depth = tl.arange(0, BLOCK_K)[None, None, :]
    weights = down + (expert * w_0 + row * w_1)[:, :, None] + depth.to(tl.int64) * w_2
    values = inner + slot[:, :, None] * WIDTH + depth
    block = tl.load(weights, mask=here[:, :, None] & (depth < WIDTH), other=0.0)
    share = widen(tl.load(shares + slot, mask=here, other=0.0))
    total = tl.zeros((CHOICES, BLOCK_N), tl.float32)
    if bias is not None:
        total = widen(tl.load(bias + expert * bias_0 + row * bias_1, mask=here, other=0.0))
    wait_for_previous(CHAINED)
    acc = tl.zeros((CHOICES, BLOCK_N, BLOCK_K * down.dtype.element_ty.primitive_bitwidth // 128), tl.float32)
    last: tl.constexpr = (WIDTH - 1) // BLOCK_K * BLOCK_K
    for at in range(BLOCK_K, last + 1, BLOCK_K):
        inside = here[:, :, None] & (depth < WIDTH - at)
        ahead = tl.load(weights + tl.cast(at, tl.int64) * w_2, mask=inside, other=0.0)
        acc += _products(block, tl.load(values + (at - BLOCK_K), mask=here[:, :, None], other=0.0))
        block = ahead
    acc += _products(block, tl.load(values + last, mask=here[:, :, None] & (depth < WIDTH - last), other=0.0))
    result = tl.sum((total + tl.sum(acc, 2)) * share, 0)
    tl.store(out + token * HIDDEN + column, narrow(result, out.dtype.element_ty), mask=column < HIDDEN)


def bias_strides(bias: Tensor | None) -> tuple[int, ...]:
    return (0, 0) if bias is None else bias.stride()


class Unsorted:
    """For layers like this one, none of whose sizes is 0."""

    def __init__(self, layer: Layer, up: Mapping[str, Any], down: Mapping[str, Any], chained: bool) -> None:
        (experts, hidden, width), (tokens, top_k), gate = layer.down.shape, layer.ids.shape, layer.gate
        sizes, slots = (experts, top_k, hidden, width), tokens * top_k
        self._inner, self._out = (slots, width), (tokens, hidden)
        options = {"num_stages": 1} | loads_together(layer.x.device)
        self._up = Step(
            _up_unsorted,
            slots * triton.cdiv(width, up["block_n"]),
            *(slots, *layer.x.stride(), *layer.gate_up.stride(), *bias_strides(layer.gate_up_bias)),
            *(*sizes, up["block_n"], up["block_k"], chained),
            *((2, *gate) if gate else (1, layer.activation or "none", False, 0.0, 0.0)),
            num_warps=up["num_warps"],
            **options,
        )
        self._down = Step(
            _down_unsorted,
            tokens * triton.cdiv(hidden, down["block_n"]),
            *(tokens, *layer.down.stride(), *bias_strides(layer.down_bias)),
            *(*sizes, down["block_n"], down["block_k"], chained, triton.next_power_of_2(top_k)),
            num_warps=down["num_warps"],
            **options | chain_options(chained),
        )

    def run(self, layer: Layer) -> Tensor:
        x, ids, weights = layer.x, layer.ids.contiguous(), layer.weights.contiguous()
        self._up(x, layer.gate_up, layer.gate_up_bias, ids, inner := x.new_empty(self._inner))
        self._down(inner, layer.down, layer.down_bias, ids, weights, out := x.new_empty(self._out))
        return out
