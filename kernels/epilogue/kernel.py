"""The kernel of `linear_combination`: the epilogue, applied to a tensor in memory."""

import triton
import triton.language as tl

from tiletune.kernels.common.elementwise import block_indices, in_whole_block, locate, tail_indices
from tiletune.kernels.common.numerics import narrow, widen
from tiletune.kernels.epilogue.device import epilogue, read_factor


@triton.jit
def _combine(
    out: tl.tensor,
    acc: tl.tensor,
    acc_walk: tl.tuple,
    source: tl.tensor,
    source_walk: tl.tuple,
    factors: tl.tuple,
    index: tl.tensor,
    mask: tl.tensor,
    ACTIVATION: tl.constexpr,
    VECTOR: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    x = widen(tl.load(acc + locate(index, acc_walk, VECTOR), mask=mask, eviction_policy=EVICTION))
    if source is not None:
        source += locate(index, source_walk, VECTOR)
    x = epilogue(x, factors[0], factors[1], source, mask, None, ACTIVATION)
    tl.store(out + index, narrow(x, out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["n"])
def linear_combination_kernel(
    out: tl.tensor,
    acc: tl.tensor,
    acc_walk: tl.tuple,
    source: tl.tensor,
    source_walk: tl.tuple,
    alpha: tl.tensor,
    beta: tl.tensor,
    n: tl.int64,
    ALPHA_IN_MEMORY: tl.constexpr,
    BETA_IN_MEMORY: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    """`out` is dense, and the walks lead through `acc` and `source` in its order. `source` may be None."""
    factors = read_factor(alpha, 0, ALPHA_IN_MEMORY), read_factor(beta, 0, BETA_IN_MEMORY)
    if in_whole_block(n, BLOCK):
        index, every = block_indices(BLOCK, VECTOR), tl.full([BLOCK], 1, tl.int1)
        _combine(out, acc, acc_walk, source, source_walk, factors, index, every, ACTIVATION, VECTOR, EVICTION)
    else:
        tail = tail_indices(n, BLOCK)
        _combine(out, acc, acc_walk, source, source_walk, factors, tail, tail < n, ACTIVATION, 1, EVICTION)
