"""How `MXFP4` keeps its codes and scales: in the order in which the tensor cores' threads want them.

A matrix is cut into strips of 16 rows, and a strip into atoms of 64 along K. Zeros fill the last of each.
Codes and scales are both uint8 [..., strips, bytes], one atom after another.

- An atom's codes are [8 pairs of rows, 4 runs of 16 along K, 4 words]. Word t of a run holds places 2t,
  2t + 1, 2t + 8 and 2t + 9 of both rows, which is one thread's share of a 16×16 operand.
- Its scales are [8 pairs of rows, 2 blocks, 2 rows].

A word makes four registers of two bf16: the first two places of either row, then the last two of either.
With a code's sign at bit 15 and the rest at bits 8 to 6, a bf16 is the code's value times 2⁻¹²⁶. Rotating the
word right by 0, 3 and 6 bits puts three registers there. One multiplication spreads the spare bits there too.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tiletune.kernels.formats.fields import MXFP4_BLOCK

STRIP, ATOM = 16, 64
ATOM_BYTES, ATOM_SCALES = STRIP * ATOM // 2, STRIP * ATOM // MXFP4_BLOCK
CODE_BITS, SPARE_BITS, SPREAD = 0x81C081C0, 0x001B001B, 2208
_ROTATIONS = (0, 3, 6)
_BYTES_AT_ONCE = 1 << 23  # bounds the memory for intermediates


def _code(half: Any) -> Any:
    return half >> 12 & 8 | half >> 6 & 7


def _words_of_bytes() -> list[list[int]]:
    """What a checkpoint's byte adds to a word, as each of the registers."""
    placed = [(code & 8) << 12 | (code & 7) << 6 for code in range(16)]
    spare = sorted((bits for bits in range(32) if bits & SPARE_BITS == bits), key=lambda b: _code(b * SPREAD))
    pairs, left = ([low | high << 16 for high, low in itertools.product(h, h)] for h in (placed, spare))
    return [*([pair << turn | pair >> 32 - turn for pair in pairs] for turn in _ROTATIONS), left]


_WORDS_OF_BYTES = _words_of_bytes()


def _pack_strips(strips: Tensor) -> Tensor:
    table = torch.tensor(_WORDS_OF_BYTES, dtype=torch.int64, device=strips.device).int()
    runs = strips.reshape(len(strips), 8, 2, -1, 4, 2, 4).permute(5, 2, 0, 3, 1, 4, 6)
    words = torch.stack([table[i][runs[i // 2, i % 2].int()] for i in range(4)]).sum(0, dtype=torch.int32)
    return words.reshape(len(strips), -1).view(torch.uint8)


def _unpack_strips(strips: Tensor) -> Tensor:
    words = strips.reshape(-1).view(torch.int32).long() & 0xFFFFFFFF
    registers = [*(words >> turn | words << 32 - turn for turn in _ROTATIONS), (words & SPARE_BITS) * SPREAD]
    pairs = torch.stack([(_code(bits) | _code(bits >> 16) << 4).to(torch.uint8) for bits in registers])
    return pairs.view(2, 2, len(strips), -1, 8, 4, 4).permute(2, 4, 1, 3, 5, 0, 6).reshape(len(strips), -1)


def _by_strips(convert: Callable[[Tensor], Tensor], data: Tensor) -> Tensor:
    """`data` is [..., strips, bytes], and so is the result."""
    strips = data.reshape(math.prod(data.shape[:-1]), data.shape[-1])
    result, step = strips.new_empty(strips.shape), _BYTES_AT_ONCE // max(strips.shape[1], 1) + 1
    for first in range(0, len(strips) if data.numel() else 0, step):
        result[first : first + step] = convert(strips[first : first + step])
    return result.view(data.shape)


def _in_strips(rows: Tensor, atom_width: int) -> Tensor:
    """From [..., N, width] to [..., strips, 16 rows of whole atoms]."""
    padding = 0, -rows.shape[-1] % atom_width, 0, -rows.shape[-2] % STRIP
    *stack, n, width = (rows := F.pad(rows, padding) if any(padding) else rows).shape
    return rows.reshape(*stack, n // STRIP, STRIP * width)


def _in_rows(strips: Tensor, n: int, width: int) -> Tensor:
    *stack, count, size = strips.shape
    return strips.reshape(*stack, count * STRIP, size // STRIP)[..., :n, :width].contiguous()


def pack(blocks: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """From a checkpoint's [..., N, K/32, 16] and [..., N, K/32], into new memory."""
    scales = _in_strips(scales, 2)
    scales = scales.unflatten(-1, (8, 2, scales.shape[-1] // ATOM_SCALES, 2)).movedim((-2, -3), (-4, -1))
    values = _by_strips(_pack_strips, _in_strips(blocks.flatten(-2), ATOM // 2))
    return values, scales.clone(memory_format=torch.contiguous_format).flatten(-4)


def unpack(values: Tensor, scales: Tensor, n: int, k: int) -> tuple[Tensor, Tensor]:
    count = k // MXFP4_BLOCK
    scales = scales.unflatten(-1, (scales.shape[-1] // ATOM_SCALES, 8, 2, 2)).movedim((-4, -1), (-2, -3))
    blocks = _in_rows(_by_strips(_unpack_strips, values), n, k // 2).unflatten(-1, (count, MXFP4_BLOCK // 2))
    return blocks, _in_rows(scales.flatten(-4), n, count)
