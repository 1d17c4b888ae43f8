"""A counter in scratch memory that nobody has to clear.

Clearing would cost a second launch, and a buffer kept between calls could not be shared by streams or
graphs. So a counter in use carries a 40-bit mark above its count. A program that finds no mark sets it,
with a count of 0, and the last one to use it takes it off. The mark is a NaN in f16, bf16, f32 and f64 that
no arithmetic produces, so leftover data does not hold it.
"""

import triton
import triton.language as tl

COUNT_BITS = tl.constexpr(24)
_MARK = tl.constexpr(0x7FFB7FD39D << 24)


@triton.jit
def peek(counter: tl.tensor) -> tl.tensor:
    """Call this early: its latency hides behind the main loop."""
    return tl.load(counter, volatile=True)


@triton.jit
def join(counter: tl.tensor, peeked: tl.tensor) -> None:
    """Every program must join before it first uses the counter."""
    marked = (peeked >> COUNT_BITS) == (_MARK >> COUNT_BITS)
    tl.atomic_cas(counter, peeked, tl.where(marked, peeked, _MARK), sem="relaxed")


@triton.jit
def draw(counter: tl.tensor, total: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """Returns how many were drawn before. There must be `total` draws in all."""
    before = (tl.atomic_add(counter, 1, sem=ORDER) - _MARK).to(tl.int32)
    tl.store(counter, 0, mask=before == total - 1)
    return before


@triton.jit
def drawn(counter: tl.tensor) -> tl.tensor:
    """How many have been drawn. Only a program with a draw still to make may ask."""
    return (peek(counter) - _MARK).to(tl.int32)
