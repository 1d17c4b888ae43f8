"""What the elementwise kernels share: blocks of consecutive indices, over tensors with any strides."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tiletune.kernels.common.checks import check_power_of_two
from tiletune.kernels.common.division import MAX_DIVISOR, divider, quotient_remainder

_VECTOR_BYTES = 16
_RUN = 8
TAIL = tl.constexpr(256)


class Walk(NamedTuple):
    """Where each index lies in a strided tensor. Dimensions are innermost first.

    `sizes` are dividers, or plain integers if the indices are `wide`: past 32 bits. Indices come in aligned
    runs of `run` that are adjacent in memory.
    """

    sizes: tuple[Any, ...]
    strides: tuple[int, ...]
    run: tl.constexpr
    wide: tl.constexpr


def check_blocking(block: int, num_warps: int) -> None:
    check_power_of_two("block", block, 16, 32_768)
    check_power_of_two("num_warps", num_warps, 1, 32)


def grid(n: int, block: int) -> tuple[int]:
    """A program for each whole block, and then one for each TAIL of the rest.

    Whole blocks need no mask, so they move 16 bytes at a time whatever n is. A masked access moves one
    element, so a masked block as long as the others would set how many registers the kernel takes.
    """
    return (n // block + -(-(n % block) // TAIL.value),)


def vector_length(*tensors: torch.Tensor) -> int:
    """The elements in one access of the widest dtype."""
    return _VECTOR_BYTES // max(tensor.itemsize for tensor in tensors)


def walk(tensor: torch.Tensor, lead: torch.Tensor) -> Walk | None:
    """`tensor` in the order that `lead`, of the same shape, has in memory. None: index i is at offset i."""
    return None if tensor.is_contiguous() and lead.is_contiguous() else walk_strides(tensor.stride(), lead)


def walk_strides(strides: Sequence[int], lead: torch.Tensor) -> Walk | None:
    sizes: list[int] = []
    steps: list[int] = []
    for dim in sorted((dim for dim, size in enumerate(lead.shape) if size > 1), key=lead.stride):
        if sizes and strides[dim] == steps[-1] * sizes[-1]:
            sizes[-1] *= lead.shape[dim]
        else:
            sizes.append(lead.shape[dim])
            steps.append(strides[dim])
    if steps in ([], [1]):
        return None
    in_runs = steps[0] == 1 and all(number % _RUN == 0 for number in (sizes[0], *steps[1:]))
    wide = lead.numel() > MAX_DIVISOR
    divisors = tuple(sizes if wide else map(divider, sizes))
    return Walk(divisors, tuple(steps), tl.constexpr(_RUN if in_runs else 1), tl.constexpr(wide))


@triton.jit
def in_whole_block(n: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return (tl.program_id(0).to(tl.int64) + 1) * BLOCK <= n


@triton.jit
def block_indices(BLOCK: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """A thread is held to VECTOR adjacent elements.

    Tensors of unlike dtypes would otherwise get unlike layouts, and values would cross through shared memory.
    """
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return tl.max_contiguous(tl.multiple_of(index, VECTOR), VECTOR)


@triton.jit
def tail_indices(n: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Some may be n or more."""
    whole = tl.cast(n, tl.int64) // BLOCK
    index = whole * BLOCK + (tl.program_id(0) - whole) * TAIL + tl.arange(0, TAIL)
    return tl.max_contiguous(index, 1)


@triton.jit
def locate(index: tl.tensor, walk: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    """The offsets of int64 indices that come in aligned runs of VECTOR."""
    if walk is None:
        offset = index
    else:
        rest = index if walk.wide else index.to(tl.uint32)
        offset = tl.zeros_like(index)
        for dim in tl.static_range(len(walk.strides) - 1):
            if walk.wide:
                rest, place = rest // walk.sizes[dim], rest % walk.sizes[dim]
            else:
                rest, place = quotient_remainder(rest, walk.sizes[dim])
            offset += place.to(tl.int64) * walk.strides[dim]
        offset += rest.to(tl.int64) * walk.strides[len(walk.strides) - 1]
        RUN: tl.constexpr = min(walk.run, VECTOR)
        offset = tl.max_contiguous(tl.multiple_of(offset, RUN), RUN)
    return offset
