"""Split-K in one launch: the programs of a tile store their partial sums, meet, and share the adding.

The tile's rows are cut into pieces, which the slices take in turn. For that each must wait for the others,
which may not have started. So one that has waited long gives up for all, and the last to leave then adds
every piece: nothing can deadlock. Slices are added in the same order either way.

They meet at a counter, which they find zero and leave zero. It counts events: each slice's arrival, and the
departure of each that has a piece to wait for.
"""

import triton
import triton.language as tl

from tiletune.kernels.common.numerics import INTERPRETING, only_if
from tiletune.kernels.gemm.device.store import finish
from tiletune.kernels.gemm.device.types import Output, Slice, Tile, Variant

_GAVE_UP = tl.constexpr(1 << 8)
_POLLS = tl.constexpr(32)  # about 0.4 µs each


@triton.jit
def finish_slice(acc: tl.tensor, output: Output, tile: Tile, split: Slice, V: Variant) -> None:
    partials = split.scratch.partials + split.tile.to(tl.int64) * split.parts * (V.block_m * V.block_n)
    rows, columns = tl.arange(0, V.block_m)[:, None], tl.arange(0, V.block_n)[None, :]
    own = partials + ((split.part * V.block_m + rows) * V.block_n + columns)
    tl.store(own, acc, mask=rows < tile.end - tile.row)
    first, step = meet(split.scratch.counters + split.tile, split.part, split.parts, V)
    height: tl.constexpr = V.block_m // V.pieces
    for piece in range(first, V.pieces, step):
        down = piece * height + tl.arange(0, height)[:, None]
        total = _add_up(partials + (down * V.block_n + columns), down < tile.end - tile.row, split.parts, V)
        finish(total, output, Tile(tile.group, tile.row + piece * height, tile.column, tile.end), V)


@triton.jit
def meet(counter: tl.tensor, part: tl.tensor, parts: tl.tensor, V: Variant) -> tl.tuple:
    """Call it once this slice's sums are stored. Returns the first piece for it to add, and the step."""
    tl.debug_barrier()  # one thread counts, for the stores of all
    state = tl.atomic_add(counter, 1, sem="acq_rel") + 1
    events = parts + tl.minimum(parts, V.pieces)
    if part < V.pieces:
        polls = 0
        while (state >= 0) & (state < parts):
            if polls < (1 if INTERPRETING else _POLLS):  # the interpreter runs one program at a time
                state = tl.atomic_add(counter, 0, sem="acquire")
            else:
                seen = tl.atomic_cas(counter, state, state + _GAVE_UP, sem="acquire")
                state = tl.where(seen == state, state + _GAVE_UP, seen)
            polls += 1
        if state < _GAVE_UP:
            # All events sum to zero, so none has an answer to wait for. On the way the sum is negative.
            tl.atomic_add(counter, tl.where(part == 0, 1 - events, 1), sem="relaxed")
        else:
            state = tl.atomic_add(counter, 1, sem="acq_rel") + 1
    shared, is_last = state < _GAVE_UP, state == events + _GAVE_UP
    tl.store(counter, 0, mask=is_last)
    return tl.where(shared, part, tl.where(is_last, 0, V.pieces)), tl.where(shared, parts, 1)


@triton.jit
def _add_up(partials: tl.tensor, inside: tl.tensor, parts: tl.tensor, V: Variant) -> tl.tensor:
    """`partials` points to a piece of the first slice."""
    in_flight: tl.constexpr = min(max(16384 // partials.numel, 1), 2 * V.pieces)
    total = tl.zeros(partials.shape, tl.float32)
    for first in range(0, parts, in_flight):
        for i in tl.static_range(in_flight):
            places = partials + (first + i) * (V.block_m * V.block_n)
            total += tl.load(places, mask=only_if(first + i < parts, inside), other=0.0, cache_modifier=".cg")
    return total
