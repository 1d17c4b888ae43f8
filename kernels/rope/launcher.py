"""Checks the arguments of `rope_` and launches it."""

import math

import torch

from tiletune.kernels.common.division import divider
from tiletune.kernels.common.launching import FP_FUSION, mark_written, on_device
from tiletune.kernels.rope.arguments import (
    check_apart,
    check_heads,
    check_positions,
    check_table,
    choose_style,
    rotary_width,
)
from tiletune.kernels.rope.device import rope_kernel
from tiletune.kernels.rope.scaling import Frequencies, Scaling, frequencies
from tiletune.kernels.rope.tiles import block_pairs, check_tile


def launch_rope(
    q: torch.Tensor,
    k: torch.Tensor | None = None,
    *,
    positions: torch.Tensor | None = None,
    offset: int = 0,
    base: float | None = None,
    scaling: Scaling | None = None,
    cos_sin: torch.Tensor | None = None,
    rotary_dim: int | None = None,
    style: str | None = None,
    backwards: bool = False,
    block_tokens: int,
    block_heads: int,
    num_warps: int,
) -> None:
    check_heads(q, k)
    style = choose_style(style, scaling)
    offset = check_positions(q, positions, offset)
    width = rotary_width(q, rotary_dim, scaling, cos_sin)
    check_apart(q, k, positions, cos_sin)
    check_tile(block_tokens, block_heads, num_warps, width)
    tokens, q_heads, _ = q.shape
    if cos_sin is not None:
        check_table(cos_sin, offset + tokens if positions is None else 0, base, scaling)
    turning = frequencies(base, scaling or {}, width)
    heads, pairs = q_heads + (0 if k is None else k.shape[1]), width // 2
    if tokens * heads * pairs == 0:
        return
    head_blocks, pair_block = -(-heads // block_heads), block_pairs(width)
    with on_device(q.device):
        rope_kernel[-(-tokens // block_tokens) * head_blocks, -(-pairs // pair_block)](
            _strided(q),
            _strided(q if k is None else k),
            tokens,
            q_heads,
            heads,
            divider(head_blocks),
            _strided(positions),
            offset,
            _strided(cos_sin),
            0 if cos_sin is None else len(cos_sin),
            *_rates(turning, pairs),
            turning.amplitude,
            ALIGNED=_is_aligned(q) and (k is None or _is_aligned(k)),
            BLENDED=bool(turning.per_pair or turning.per_radian),
            INTERLEAVED=style == "interleaved",
            BACKWARDS=backwards,
            PAIRS=pairs,
            PAIR_BITS=(pairs - 1).bit_length(),
            BLOCK_TOKENS=block_tokens,
            BLOCK_HEADS=block_heads,
            BLOCK_PAIRS=pair_block,
            num_warps=num_warps,
            **FP_FUSION,
        )
    mark_written(q)
    if k is not None:
        mark_written(k)


def _strided(tensor: torch.Tensor | None) -> tuple[torch.Tensor | int, ...] | None:
    return None if tensor is None else (tensor, *tensor.stride())


def _is_aligned(heads: torch.Tensor) -> bool:
    return (heads.data_ptr() | (heads.stride(0) | heads.stride(1)) * heads.itemsize) % 16 == 0


def _rates(turning: Frequencies, pairs: int) -> tuple[float, ...]:
    """The kernel's `first` to `per_rate`."""
    first = 1 / (math.pi * turning.divisor)
    ratio = turning.base ** (-1 / pairs)
    return first, ratio, 1 / turning.factor, turning.kept, turning.per_pair, turning.per_radian * math.pi
