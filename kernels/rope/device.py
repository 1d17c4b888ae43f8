"""The RoPE kernel: in place, on Q and K in one launch.

The heads of Q and then those of K count as one axis. A program takes a tile [tokens, heads, pairs] and loads
all of it before it works out the angles, which that hides; a thread's heads share them.
"""

import triton
import triton.language as tl

from tiletune.kernels.common.division import quotient_remainder
from tiletune.kernels.common.numerics import narrow, widen
from tiletune.kernels.rope.angles import blend, computed, half_turn_rates, looked_up


@triton.jit
def _head_starts(
    q: tl.tuple, k: tl.tuple, q_heads: tl.tensor, token: tl.tensor, head: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    in_q = q[0] + (token * q[1] + head.to(tl.int64) * q[2])
    in_k = k[0] + (token * k[1] + (head - q_heads).to(tl.int64) * k[2])
    # As integers, because AMD's compiler cannot choose between pointers into two tensors.
    starts = tl.where(head < q_heads, in_q.to(tl.int64), in_k.to(tl.int64)).to(q[0].dtype)
    if ALIGNED and starts.numel > 1:  # the compiler makes a lone start a scalar, and then aborts on the hint
        starts = tl.multiple_of(starts, [16, 16, 16])
    return starts


@triton.jit(do_not_specialize=["tokens", "q_heads", "heads", "offset", "table_rows"])
def rope_kernel(
    q: tl.tuple,
    k: tl.tuple,
    tokens: tl.int64,
    q_heads: tl.int32,
    heads: tl.int32,
    head_blocks: tl.tuple,
    positions: tl.tuple,
    offset: tl.int64,
    table: tl.tuple,
    table_rows: tl.int64,
    first: tl.float64,
    ratio: tl.float64,
    slowest: tl.float64,
    kept: tl.float64,
    per_pair: tl.float64,
    per_rate: tl.float64,
    amplitude: tl.tensor,
    ALIGNED: tl.constexpr,
    BLENDED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BACKWARDS: tl.constexpr,
    PAIRS: tl.constexpr,
    PAIR_BITS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """`q`, `k`, `positions` and `table` are each a pointer and its strides; the last two may be None.

    ALIGNED: every head starts on a multiple of 16 bytes. Rates are in half-turns a position.
    """
    token_block, head_block = quotient_remainder(tl.program_id(0), head_blocks)
    token = token_block.to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None, None]
    head = head_block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[None, :, None]
    first_pair = tl.program_id(1) * BLOCK_PAIRS if PAIRS > BLOCK_PAIRS else 0
    pair = first_pair + tl.arange(0, BLOCK_PAIRS)[None, None, :]
    mask = (token < tokens) & (head < heads)
    starts, step = _head_starts(q, k, q_heads, token, head, ALIGNED), tl.where(head < q_heads, q[3], k[3])

    if positions is None:
        position = token + offset
    else:
        position = tl.load(positions[0] + token * positions[1], token < tokens, other=0).to(tl.int64)
    if INTERLEAVED:
        column = 2 * first_pair + tl.arange(0, 2 * BLOCK_PAIRS)[None, None, :]
        places, mask = starts + column.to(tl.int64) * step, mask & (column < 2 * PAIRS)
        x, y = tl.split(widen(tl.load(places, mask)).reshape(BLOCK_TOKENS, BLOCK_HEADS, BLOCK_PAIRS, 2))
    else:
        x_places, mask = starts + pair.to(tl.int64) * step, mask & (pair < PAIRS)
        y_places = starts + (pair + PAIRS).to(tl.int64) * step
        x, y = widen(tl.load(x_places, mask)), widen(tl.load(y_places, mask))
    # A tile with fewer pairs than threads is loaded by several threads each, and one must not read what
    # another has already written.
    if BLOCK_TOKENS * BLOCK_HEADS * BLOCK_PAIRS < 1024:
        tl.debug_barrier()

    if table is None:
        rate = half_turn_rates(pair, first, ratio, PAIR_BITS)
        if BLENDED:
            rate = blend(rate, pair, (slowest, kept, per_pair, per_rate))
        cos, sin = computed(position.to(tl.float64) * rate, amplitude)
    else:
        cos, sin = looked_up(table, table_rows, position, pair, PAIRS)

    if BACKWARDS:
        sin = -sin
    dtype: tl.constexpr = q[0].dtype.element_ty
    x, y = x * cos - y * sin, x * sin + y * cos
    if INTERLEAVED:
        tl.store(
            places, narrow(tl.join(x, y).reshape(BLOCK_TOKENS, BLOCK_HEADS, 2 * BLOCK_PAIRS), dtype), mask
        )
    else:
        tl.store(x_places, narrow(x, dtype), mask)
        tl.store(y_places, narrow(y, dtype), mask)
