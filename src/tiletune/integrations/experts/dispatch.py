"""Copies each token to a row for each of its experts, with the rows sorted by expert.

A slot is one choice of one token. Its row is the number of slots that sort before it, by expert and then by
slot, so every program can count that for itself: there are no atomics, and the order is always the same.
An id outside [0, experts), as expert parallelism gives to another device's experts, sorts last. Its row is
left unwritten, past the last offset, and its position is -1.

Counting over all slots is quadratic. So where they are many, a first launch tallies them by chunks, and
a program compares slots only within its own chunk.
"""

import torch
import triton
import triton.language as tl

from tiletune.kernels.common.launching import on_device

ONE_CHUNK_SLOTS = 4096
CHUNK = tl.constexpr(1024)
_SLOTS = tl.constexpr(8)
_STEP = tl.constexpr(512)
_CHUNKS_STEP = tl.constexpr(64)


@triton.jit
def _load_experts(ids: tl.tensor, slot: tl.tensor, end: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    expert = tl.load(ids + slot, mask=slot < end, other=EXPERTS)
    return tl.where((expert >= 0) & (expert < EXPERTS), expert, EXPERTS).to(tl.int32)


@triton.jit(do_not_specialize=["slots"])
def _tally(
    ids: tl.tensor, below: tl.tensor, slots: tl.tensor, EXPERTS: tl.constexpr, BINS: tl.constexpr
) -> None:
    """below[e, chunk] = how many of the chunk's slots chose an expert below e, for e up to EXPERTS."""
    chunk, bins = tl.program_id(0), tl.arange(0, BINS)
    counts = tl.histogram(_load_experts(ids, chunk * CHUNK + tl.arange(0, CHUNK), slots, EXPERTS), BINS)
    tl.store(below + bins * tl.num_programs(0) + chunk, tl.cumsum(counts, 0) - counts, mask=bins <= EXPERTS)


@triton.jit
def _rank_in_other_chunks(
    below: tl.tensor, chunks: tl.tensor, expert: tl.tensor, chunk: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    before = tl.zeros((_SLOTS, _CHUNKS_STEP), tl.int32)
    for first in range(0, chunks, _CHUNKS_STEP):
        other = first + tl.arange(0, _CHUNKS_STEP)[None, :]
        bound = expert[:, None] + (other < chunk).to(tl.int32)
        wanted = (other < chunks) & (other != chunk) & (expert[:, None] < EXPERTS)
        before += tl.load(below + bound * chunks + other, mask=wanted, other=0)
    return tl.sum(before, 1)


@triton.jit
def _rank(
    ids: tl.tensor,
    below: tl.tensor,
    slots: tl.tensor,
    expert: tl.tensor,
    slot: tl.tensor,
    chunk: tl.tensor,
    EXPERTS: tl.constexpr,
) -> tl.tensor:
    """How many slots sort before each (expert, slot). All of `slot` lie in `chunk`, or just past the last."""
    start, end, rank = 0, slots, tl.zeros((_SLOTS,), tl.int32)
    if below is not None:
        start = chunk * CHUNK
        end = tl.minimum(start + CHUNK, slots)
        rank = _rank_in_other_chunks(below, tl.cdiv(slots, CHUNK), expert, chunk, EXPERTS)
    before = tl.zeros((_SLOTS, _STEP), tl.int32)
    for first in range(start, end, _STEP):
        other = first + tl.arange(0, _STEP)
        theirs = _load_experts(ids, other, end, EXPERTS)
        # An earlier slot of the same expert sorts before too.
        bound = expert[:, None] + (other[None, :] < slot[:, None]).to(tl.int32)
        before += (theirs[None, :] < bound).to(tl.int32)
    return rank + tl.sum(before, 1)


@triton.jit(do_not_specialize=["slots"])
def _dispatch(
    tokens: tl.tensor,
    ids: tl.tensor,
    below: tl.tensor,
    rows: tl.tensor,
    offs: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    first = tl.program_id(0) * _SLOTS - (EXPERTS + _SLOTS - 1) // _SLOTS * _SLOTS
    if first < 0:
        # The first programs write the offsets: an expert's rows end where one more slot of it would go.
        group = tl.program_id(0) * _SLOTS + tl.arange(0, _SLOTS)
        past = tl.zeros((_SLOTS,), tl.int32) + slots
        ends = _rank(ids, below, slots, group, past, (slots - 1) // CHUNK, EXPERTS)
        tl.store(offs + group, ends, mask=group < EXPERTS)
    else:
        slot = first + tl.arange(0, _SLOTS)
        expert = _load_experts(ids, slot, slots, EXPERTS)
        row = _rank(ids, below, slots, expert, slot, first // CHUNK, EXPERTS)
        tl.store(positions + slot, tl.where(expert < EXPERTS, row, -1), mask=slot < slots)
        source = tokens + (slot // TOP_K).to(tl.int64)[:, None] * WIDTH
        target = rows + row.to(tl.int64)[:, None] * WIDTH
        for start in range(0, WIDTH, _STEP):
            column = start + tl.arange(0, _STEP)[None, :]
            inside = (expert < EXPERTS)[:, None] & (column < WIDTH)
            tl.store(target + column, tl.load(source + column, mask=inside), mask=inside)


def _outputs(
    tokens: torch.Tensor, ids: torch.Tensor, experts: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    rows = tokens.new_empty((ids.numel(), tokens.shape[1]))
    return rows, ids.new_empty(experts, dtype=torch.int32), ids.new_empty(ids.shape, dtype=torch.int32)


def dispatch(
    tokens: torch.Tensor, ids: torch.Tensor, experts: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """tokens [T, width] and ids [T, top_k] give the rows, each expert's end row, and each slot's row."""
    tokens, ids = tokens.contiguous(), ids.contiguous()
    rows, offs, positions = _outputs(tokens, ids, experts)
    (slots, width), top_k, below = rows.shape, ids.shape[1], None
    with on_device(tokens.device):
        if slots > ONE_CHUNK_SLOTS:
            chunks = -(-slots // CHUNK.value)
            below = offs.new_empty((experts + 1, chunks))
            _tally[(chunks,)](ids, below, slots, experts, max(64, 1 << experts.bit_length()))
        programs = -(-experts // _SLOTS.value) - (-slots // _SLOTS.value)
        _dispatch[(programs,)](
            tokens, ids, below, rows, offs, positions, slots, experts, top_k, width, num_warps=8
        )
    return rows, offs, positions


dispatch_operator = torch.library.custom_op("tiletune::experts_dispatch", dispatch, mutates_args=())
dispatch_operator.register_fake(_outputs)
