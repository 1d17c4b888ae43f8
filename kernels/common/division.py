"""Division of unsigned 32-bit integers by a multiplier worked out on the host (Granlund and Montgomery)."""

import triton
import triton.language as tl

from tiletune.kernels.common.scalars import whole_number

MAX_DIVISOR = 2**32 - 1
Divider = tuple[int, int]
# Triton compiles afresh for an integer that is 1, a multiple of 16, or of another width. With these bits set,
# every word is an odd 64-bit one.
_FRAME = 1 << 62 | 1


def divider(divisor: int) -> Divider:
    """`divisor` as one kernel argument, for `quotient`, `remainder` and `quotient_remainder`."""
    divisor = whole_number("divisor", divisor, 1, MAX_DIVISOR)
    bits = (divisor - 1).bit_length()
    multiplier = (((1 << bits) - divisor) << 32) // divisor + 1
    return (
        _FRAME | multiplier << 16 | min(bits, 1) << 8,
        _FRAME | divisor << 16 | max(bits - 1, 0) << 8,
    )


@triton.jit
def _unpack(word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return (word >> 16).to(tl.uint32), (word >> 8).to(tl.uint32) & 31


@triton.jit
def quotient(n: tl.tensor, by: tl.tuple) -> tl.tensor:
    """n // divisor, in n's dtype. `n` is a scalar or block of uint32, or of int32 read as unsigned."""
    tl.static_assert(n.dtype == tl.uint32 or n.dtype == tl.int32, "n must be uint32 or int32")
    multiplier, first_shift = _unpack(by[0])
    _, second_shift = _unpack(by[1])
    unsigned = n.to(tl.uint32, bitcast=True)
    high = tl.umulhi(unsigned, multiplier)
    return ((high + ((unsigned - high) >> first_shift)) >> second_shift).to(n.dtype, bitcast=True)


@triton.jit
def quotient_remainder(n: tl.tensor, by: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Both, for the price of `remainder`."""
    divisor, _ = _unpack(by[1])
    times = quotient(n, by)
    return times, n - times * divisor.to(n.dtype, bitcast=True)


@triton.jit
def remainder(n: tl.tensor, by: tl.tuple) -> tl.tensor:
    """n % divisor, on the terms of `quotient`."""
    return quotient_remainder(n, by)[1]
