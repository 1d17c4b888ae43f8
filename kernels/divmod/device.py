"""The kernel of `fast_divmod`, and the functions that a user's own kernel can divide with.

Pass `divider(d)` as one argument, `by`, and call `quotient(n, by)`, `remainder(n, by)` or
`quotient_remainder(n, by)` in the kernel. They are exact for every n, and a new d compiles nothing.
"""

import triton
import triton.language as tl

from tiletune.kernels.common.division import divider, quotient, quotient_remainder, remainder
from tiletune.kernels.common.elementwise import block_indices, in_whole_block, locate, tail_indices

__all__ = ["divider", "quotient", "quotient_remainder", "remainder"]


@triton.jit
def _divide(
    tensors: tl.tuple,
    walk: tl.tuple,
    by: tl.tuple,
    index: tl.tensor,
    mask: tl.tensor,
    VECTOR: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    x, quotients, remainders = tensors
    n = tl.load(x + locate(index, walk, VECTOR), mask=mask, eviction_policy=EVICTION)
    times, rest = quotient_remainder(n, by)
    tl.store(quotients + index, times, mask=mask)
    tl.store(remainders + index, rest, mask=mask)


@triton.jit(do_not_specialize=["n"])
def divmod_kernel(
    x: tl.tensor,
    quotients: tl.tensor,
    remainders: tl.tensor,
    walk: tl.tuple,
    by: tl.tuple,
    n: tl.int64,
    BLOCK: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    """The results are dense, and `walk` leads through `x` in their order."""
    if in_whole_block(n, BLOCK):
        _divide((x, quotients, remainders), walk, by, block_indices(BLOCK, 4), None, 4, EVICTION)
    else:
        index = tail_indices(n, BLOCK)
        _divide((x, quotients, remainders), walk, by, index, index < n, 1, EVICTION)
