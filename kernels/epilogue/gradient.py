"""The gradient through an activation."""

import triton
import triton.language as tl
from torch import Tensor

from tiletune.kernels.common.launching import FP_FUSION, on_device
from tiletune.kernels.common.numerics import narrow, widen
from tiletune.kernels.common.operators import kernel_operator

_BLOCK = tl.constexpr(2048)


@triton.jit
def clamp(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Comparisons, unlike minimum and maximum, keep a NaN on every back end."""
    return tl.where(x > most, most, tl.where(x < least, least, x))


@triton.jit
def logistic_slope(x: tl.tensor, u: tl.tensor, du: tl.tensor) -> tl.tensor:
    """Of x·sigmoid(u), where `du` is the slope of u."""
    s = 1.0 / (1.0 + tl.exp(-u))
    return s + s * (1.0 - s) * x * du


@triton.jit
def before_activation(gradient: tl.tensor, x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The gradient of `x`, from that of `activate(x)`."""
    if ACTIVATION == "relu":
        gradient = tl.where(x <= 0.0, 0.0, gradient)
    elif ACTIVATION == "silu":
        gradient *= logistic_slope(x, x, 1.0)
    elif ACTIVATION == "gelu":
        gradient *= 0.5 + 0.5 * tl.erf(0.7071067811865476 * x) + 0.3989422804014327 * x * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "gelu_tanh":
        x = clamp(x, -20.0, 20.0)  # the slope is 0 or 1 by then, and the cube must not overflow
        square = 0.07135481627260025 * x * x
        gradient *= logistic_slope(x, x * (1.5957691216057308 + square), 1.5957691216057308 + 3.0 * square)
    return gradient


@triton.jit
def activation_gradient_kernel(
    out: tl.tensor, gradient: tl.tensor, x: tl.tensor, n: tl.tensor, ACTIVATION: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    given, at = tl.load(gradient + index, index < n, other=0.0), tl.load(x + index, index < n, other=0.0)
    result = before_activation(widen(given), widen(at), ACTIVATION)
    tl.store(out + index, narrow(result, out.dtype.element_ty), index < n)


def _output(gradient: Tensor, x: Tensor, activation: str) -> Tensor:
    return gradient.new_empty(gradient.shape)


@kernel_operator("tiletune::activation_gradient", result=_output)
def activation_gradient(gradient: Tensor, x: Tensor, activation: str) -> Tensor:
    out = _output(gradient, x, activation)
    if n := out.numel():
        with on_device(out.device):
            activation_gradient_kernel[(triton.cdiv(n, _BLOCK.value),)](
                out,
                gradient.resolve_neg().contiguous(),
                x.resolve_neg().contiguous(),
                n,
                activation,
                **FP_FUSION,
            )
    return out
