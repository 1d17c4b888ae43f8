"""Sorts the tokens' choices by expert.

A slot is one choice of one token. Its row is the number of slots that sort before it, by expert and then by
slot, so every program can count that for itself: there are no atomics, and the order is always the same.
An id outside [0, experts), as expert parallelism gives to another device's experts, sorts last.

While one program can read all slots at once, each expert has one. Beyond that, a first launch tallies the
slots by chunks, and a program of the second sorts one chunk and counts the others' slots from their tallies.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tiletune.kernels.common.chaining import chain_options, let_next_start, wait_for_previous
from tiletune.kernels.common.launching import on_device
from tiletune.kernels.common.operators import kernel_operator
from tiletune.kernels.common.step import Step

FEW_SLOTS = (512, 4096)  # the sizes for which one launch is compiled
_CHUNK, _TALLIES_AT_ONCE = tl.constexpr(1024), tl.constexpr(16384)


class Routing(NamedTuple):
    """All in int32. Other devices' slots have the rows from the last offset on, and the position -1."""

    offs: Tensor  # each expert's end row
    positions: Tensor  # [tokens, top_k]: each slot's row
    slots: Tensor  # each row's slot
    tokens: Tensor  # each row's token


@triton.jit
def _experts_of(ids: tl.tensor, slot: tl.tensor, count: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """EXPERTS stands for any other device's, and for a slot past the last."""
    expert = tl.load(ids + slot, mask=slot < count, other=EXPERTS)
    return tl.where((expert >= 0) & (expert < EXPERTS), expert, EXPERTS).to(tl.int32)


@triton.jit
def _assign(
    routing: Routing, slot: tl.tensor, row: tl.tensor, here: tl.tensor, mask: tl.tensor, TOP_K: tl.constexpr
) -> None:
    tl.store(routing.positions + slot, tl.where(here, row, -1), mask=mask)
    tl.store(routing.slots + row, slot, mask=mask)
    tl.store(routing.tokens + row, slot // TOP_K, mask=mask)


@triton.jit(do_not_specialize=["count"])
def _sort_few(
    ids: tl.tensor,
    offs: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    CHAINED: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    expert, slot = tl.program_id(0), tl.arange(0, MOST)
    theirs = _experts_of(ids, slot, count, EXPERTS)
    mine = (theirs == expert) & (slot < count)
    # One sum counts both the lower experts' slots and this one's, in the two halves of a word.
    counts = tl.where(theirs < expert, 1 << 16, mine.to(tl.int32))
    total = tl.sum(counts, 0)
    row = (total >> 16) + (tl.cumsum(counts, 0) & 0xFFFF) - 1
    tl.store(offs + expert, (total >> 16) + (total & 0xFFFF), mask=expert < EXPERTS)
    _assign(Routing(offs, positions, slots, tokens), slot, row, expert < EXPERTS, mine, TOP_K)


@triton.jit(do_not_specialize=["count"])
def _tally(
    ids: tl.tensor,
    tallies: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    CHAINED: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """tallies[chunk, e] = how many of the chunk's slots chose expert e."""
    let_next_start(CHAINED)
    chunk = tl.program_id(0)
    counts = tl.histogram(_experts_of(ids, chunk * _CHUNK + tl.arange(0, _CHUNK), count, EXPERTS), BINS)
    tl.store(tallies + chunk.to(tl.int64) * BINS + tl.arange(0, BINS), counts)


@triton.jit
def _add_up(tallies: tl.tensor, BINS: tl.constexpr) -> tl.tuple:
    """Each expert's slots in all chunks, and in those before this program's."""
    step: tl.constexpr = max(1, _TALLIES_AT_ONCE // BINS)
    total, earlier = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for first in range(0, tl.num_programs(0), step):
        chunk = first + tl.arange(0, step)[:, None]
        places = tallies + chunk.to(tl.int64) * BINS + tl.arange(0, BINS)[None, :]
        counts = tl.load(places, mask=chunk < tl.num_programs(0), other=0)
        total += tl.sum(counts, 0)
        earlier += tl.sum(tl.where(chunk < tl.program_id(0), counts, 0), 0)
    return total, earlier


@triton.jit(do_not_specialize=["count"])
def _sort_many(
    ids: tl.tensor,
    tallies: tl.tensor,
    offs: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    CHAINED: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    chunk, place, bins = tl.program_id(0), tl.arange(0, _CHUNK), tl.arange(0, BINS)
    keys = tl.sort(_experts_of(ids, chunk * _CHUNK + place, count, EXPERTS) * _CHUNK + place)
    expert, slot = keys // _CHUNK, chunk * _CHUNK + keys % _CHUNK
    wait_for_previous(CHAINED)
    let_next_start(CHAINED)
    total, earlier = _add_up(tallies, BINS)
    if chunk == 0:
        tl.store(offs + bins, tl.cumsum(total, 0), mask=bins < EXPERTS)
    # Of the other chunks' slots, those of lower experts sort before, and the same expert's earlier ones.
    others = total - tl.load(tallies + chunk.to(tl.int64) * BINS + bins)
    row = place + tl.gather(tl.cumsum(others, 0) - others + earlier, expert, 0)
    _assign(Routing(offs, positions, slots, tokens), slot, row, expert < EXPERTS, slot < count, TOP_K)


def _allocate(ids: Tensor, experts: int) -> Routing:
    sizes = experts, ids.shape, ids.numel(), ids.numel()
    return Routing(*[ids.new_empty(size, dtype=torch.int32) for size in sizes])


class Sort:
    """For ids like these."""

    def __init__(self, ids: Tensor, experts: int, chained: bool = False) -> None:
        count, self._experts = ids.numel(), experts
        fixed = count, experts, max(ids.shape[1], 1), chained
        chunks, bins = triton.cdiv(count, _CHUNK.value), max(64, triton.next_power_of_2(experts + 1))
        self._tally, self._tallies = None, (chunks, bins)
        if most := next((most for most in FEW_SLOTS if count <= most), 0):
            self._place = Step(_sort_few, experts + 1, *fixed, most, num_warps=4 if most < 2048 else 16)
        else:
            self._tally = Step(_tally, chunks, count, experts, chained, bins, num_warps=8)
            self._place = Step(_sort_many, chunks, *fixed, bins, num_warps=8, **chain_options(chained))

    def __call__(self, ids: Tensor) -> Routing:
        ids, routing = ids.contiguous(), _allocate(ids, self._experts)
        if self._tally:
            self._tally(ids, tallies := routing.offs.new_empty(self._tallies))
            self._place(ids, tallies, *routing)
        else:
            self._place(ids, *routing)
        return routing


def sort(ids: Tensor, experts: int) -> Routing:
    """`ids` is [tokens, top_k]."""
    with on_device(ids.device):
        return Sort(ids, experts)(ids)


@kernel_operator("tiletune::experts_sort", result=lambda ids, experts: _allocate(ids, experts)[:])
def sort_operator(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return sort(ids, experts)[:]
