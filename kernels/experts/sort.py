"""Sorts the tokens' choices by expert.

A slot is one choice of one token. Its row is the number of slots that sort before it, by expert and then by
slot, so every program can count that for itself: there are no atomics, and the order is always the same.
An id outside [0, experts), as expert parallelism gives to another device's experts, sorts last.

While one program can read all slots at once, each expert has one. Beyond that, a first launch tallies the
slots by chunks, and a program of the second compares a few slots with the rest of their chunk.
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
_CHUNK, _SLOTS, _STEP = tl.constexpr(512), tl.constexpr(64), tl.constexpr(128)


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
    below: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    CHAINED: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """below[e, chunk] = how many of the chunk's slots chose an expert below e, for e up to EXPERTS + 1."""
    let_next_start(CHAINED)
    chunk, bins = tl.program_id(0), tl.arange(0, BINS)
    counts = tl.histogram(_experts_of(ids, chunk * _CHUNK + tl.arange(0, _CHUNK), count, EXPERTS), BINS)
    places = below + bins.to(tl.int64) * tl.num_programs(0) + chunk
    tl.store(places, tl.cumsum(counts, 0) - counts, mask=bins <= EXPERTS + 1)


@triton.jit
def _in_chunks(below: tl.tensor, chunks: tl.tensor, expert: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """How many slots have a lower expert, or the same one and lie before `chunk`."""
    before = tl.zeros((_SLOTS, _STEP), tl.int32)
    for first in range(0, chunks, _STEP):
        other = first + tl.arange(0, _STEP)[None, :]
        bound = (expert[:, None] + (other < chunk).to(tl.int32)).to(tl.int64)
        before += tl.load(below + bound * chunks + other, mask=other < chunks, other=0)
    return before


@triton.jit(do_not_specialize=["count"])
def _sort_many(
    ids: tl.tensor,
    below: tl.tensor,
    offs: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    wait_for_previous(CHAINED)
    let_next_start(CHAINED)
    chunks = tl.cdiv(count, _CHUNK)
    first = (tl.program_id(0) - (EXPERTS + _SLOTS - 1) // _SLOTS) * _SLOTS
    if first < 0:  # the first programs write the offsets
        group = tl.minimum(tl.program_id(0) * _SLOTS + tl.arange(0, _SLOTS), EXPERTS - 1)
        tl.store(offs + group, tl.sum(_in_chunks(below, chunks, group, chunks), 1))
    else:
        slot, chunk = first + tl.arange(0, _SLOTS), first // _CHUNK
        expert = _experts_of(ids, slot, count, EXPERTS)
        before = _in_chunks(below, chunks, expert, chunk)
        for start in range(chunk * _CHUNK, first + _SLOTS, _STEP):
            other = start + tl.arange(0, _STEP)
            same = _experts_of(ids, other, count, EXPERTS)[None, :] == expert[:, None]
            before += (same & (other[None, :] < slot[:, None])).to(tl.int32)
        routing = Routing(offs, positions, slots, tokens)
        _assign(routing, slot, tl.sum(before, 1), expert < EXPERTS, slot < count, TOP_K)


def _allocate(ids: Tensor, experts: int) -> Routing:
    sizes = experts, ids.shape, ids.numel(), ids.numel()
    return Routing(*[ids.new_empty(size, dtype=torch.int32) for size in sizes])


class Sort:
    """For ids like these."""

    def __init__(self, ids: Tensor, experts: int, chained: bool = False) -> None:
        count, self._experts = ids.numel(), experts
        fixed = count, experts, max(ids.shape[1], 1), chained
        self._tally, self._chunks = None, triton.cdiv(count, _CHUNK.value)
        if most := next((most for most in FEW_SLOTS if count <= most), 0):
            self._place = Step(_sort_few, experts + 1, *fixed, most, num_warps=4 if most < 2048 else 16)
        else:
            bins = max(64, triton.next_power_of_2(experts + 2))
            self._tally = Step(_tally, self._chunks, count, experts, chained, bins)
            programs = triton.cdiv(experts, _SLOTS.value) + triton.cdiv(count, _SLOTS.value)
            self._place = Step(_sort_many, programs, *fixed, num_warps=8, **chain_options(chained))

    def __call__(self, ids: Tensor) -> Routing:
        ids, routing = ids.contiguous(), _allocate(ids, self._experts)
        if self._tally:
            below = routing.offs.new_empty((self._experts + 2, self._chunks))
            self._tally(ids, below)
            self._place(ids, below, *routing)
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
