"""activation(alpha·acc + beta·source + bias), in f32. Every GEMM and `linear_combination` call this."""

import triton
import triton.language as tl

from tiletune.kernels.common.numerics import widen


@triton.jit
def read_factor(factor: tl.tensor, index: tl.tensor, IN_MEMORY: tl.constexpr) -> tl.tensor:
    """alpha or beta as f32: a number, or element `index` of a tensor."""
    return widen(tl.load(factor + index)) if IN_MEMORY else tl.cast(factor, tl.float32)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACTIVATION == "silu":
        x = x / (1.0 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh u) / 2 = sigmoid(2u), with u = sqrt(2/pi)·(x + 0.044715·x³)
        x = x / (1.0 + tl.exp(x * (-1.5957691216057308 - 0.07135481627260025 * x * x)))
    return x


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
        x += beta * widen(tl.load(source, mask=mask & (beta != 0.0), other=0.0))
    if bias is not None:
        x += bias
    return activate(x, ACTIVATION)
