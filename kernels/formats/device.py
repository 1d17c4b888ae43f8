"""FP8 on the device. Where the GPU has no such type, or is the interpreter, values travel as bytes."""

import triton
import triton.language as tl

from tiletune.kernels.common.numerics import INTERPRETING

LARGEST = tl.constexpr(448.0)


@triton.jit
def widen_fp8(x: tl.tensor) -> tl.tensor:
    """To f16, exactly."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        moved = tl.where(bits & 0x7F == 0x7F, 0x7E00, (bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16)
        wide = moved.to(tl.float16, bitcast=True) * 256  # the exponents' biases differ by 8
    else:
        wide = x.to(tl.float16)
    return wide


@triton.jit
def narrow_to_fp8(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From f32, to nearest with ties to even. What is too large becomes 448."""
    if dtype == tl.uint8:
        size = tl.minimum(tl.abs(x), LARGEST)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
        small = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last place is FP8's, 2⁻⁹
        code = tl.where(size < 0.015625, small, normal) | x.to(tl.int32, bitcast=True) >> 24 & 0x80
        narrow = tl.where(x != x, 0x7F, code).to(tl.uint8)
    else:
        narrow = x.to(dtype)
    return narrow


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """They order as the magnitudes do, with NaN the largest. A maximum of floats would drop it."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest_bits: tl.tensor) -> tl.tensor:
    scale = tl.div_rn(largest_bits.to(tl.float32, bitcast=True), LARGEST)
    least = tl.cast(1 << 23, tl.int32).to(tl.float32, bitcast=True)  # the least normal f32
    return tl.where(scale < least, least, scale)


@triton.jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest_bits(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    if INTERPRETING:  # it is slow at any but its own reductions
        largest = tl.max(magnitude_bits(x), AXIS)
    else:
        largest = magnitude_bits(tl.reduce(tl.abs(x), AXIS, _larger))
    return largest


@triton.jit
def over_scale(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """x / scale, rounded as a division is, in three instructions for each x that shares the scale."""
    if INTERPRETING:  # its fma rounds twice
        quotient = x / scale
    else:
        inverse = tl.div_rn(1.0, scale)
        rough = x * inverse
        quotient = tl.fma(tl.fma(-rough, scale, x), inverse, rough)
    return quotient
