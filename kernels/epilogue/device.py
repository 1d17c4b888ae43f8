"""activation(alpha·acc + beta·source + bias), in f32. Every GEMM and `linear_combination` call this."""

import triton
import triton.language as tl

from tiletune.kernels.common.numerics import only_if, widen


@triton.jit
def read_factor(factor: tl.tensor, index: tl.tensor, IN_MEMORY: tl.constexpr) -> tl.tensor:
    """alpha or beta as f32: a number, or element `index` of a tensor."""
    return widen(tl.load(factor + index)) if IN_MEMORY else tl.cast(factor, tl.float32)


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """x·Φ(x) = max(x, 0) − |x|·Φ(−|x|): half the instructions of erf, and no cancellation where x < 0.

    The polynomial is a weighted minimax fit of log2 Φ(−t), which adds under 1e-7 to the result's error.
    Past t = 15 the product underflows.
    """
    t = tl.minimum(tl.abs(x), 15.0)
    log = ((4.91192044e-8 * t - 1.70553573e-6) * t + 2.08100951e-5) * t - 8.94459454e-5
    log = ((log * t - 3.77588321e-4) * t + 7.37384811e-3) * t - 5.26990415e-2
    log = ((log * t - 0.459148801) * t - 1.15111074) * t - 1.0
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL) - t * tl.exp2(log)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACTIVATION == "silu":
        x = x / (1.0 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = _gelu(x)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh u) / 2 = sigmoid(2u), with u = sqrt(2/pi)·(x + 0.044715·x³)
        x = x / (1.0 + tl.exp(x * (-1.5957691216057308 - 0.07135481627260025 * x * x)))
    return x


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """activation(gate) · up. Only gpt-oss's `clamped_swiglu` reads ALPHA and LIMIT."""
    if ACTIVATION == "clamped_swiglu":
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        result = gate * _sigmoid(gate, ALPHA) * (up + 1.0)
    elif ACTIVATION == "silu":
        result = gate * _sigmoid(gate, 1.0) * up
    else:
        result = activate(gate, ACTIVATION) * up
    return result


@triton.jit
def _sigmoid(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    """The root's square needs none of the range checks that a division brings."""
    root = tl.rsqrt(1.0 + tl.exp2(x * (-1.4426950408889634 * SLOPE)))
    return root * root


@triton.jit
def epilogue(
    acc: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    source: tl.tensor,
    mask: tl.tensor,
    bias: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """`source` is a block of pointers under `mask`, not read where beta is 0. It and `bias` may be None."""
    x = acc * alpha
    if source is not None:
        x += beta * widen(tl.load(source, mask=only_if(beta != 0, mask), other=0.0))
    if bias is not None:
        x += bias
    return activate(x, ACTIVATION)
