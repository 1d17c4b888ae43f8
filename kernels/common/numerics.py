"""Conversions and masks that are right in an unrepaired interpreter too, and plain on a GPU."""

import triton
import triton.language as tl

from tiletune.autotune.declare import runtime

INTERPRETING = tl.constexpr(runtime.INTERPRETING)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETING and x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds f32 to nearest, ties to even. The interpreter's own cast to bf16 truncates."""
    if INTERPRETING and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x != x, 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))
        rounded = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def only_if(scalar: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`scalar & mask`. The interpreter would give that the type of the scalars that were compared."""
    return tl.where(scalar, mask, False) if INTERPRETING else mask & scalar
