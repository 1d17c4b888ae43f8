"""Which tiles RoPE can run, which are worth timing, and the default."""

import itertools
from typing import Any

from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device
from tiletune.kernels.common.checks import check_power_of_two
from tiletune.kernels.rope.schema import MAX_BLOCK_PAIRS, MAX_TILE, ROPE

_FILLS_THE_DEVICE = 1 << 19  # elements


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def block_pairs(rotary_dim: int) -> int:
    return min(_power_of_two(rotary_dim // 2), MAX_BLOCK_PAIRS)


def check_tile(block_tokens: int, block_heads: int, num_warps: int, rotary_dim: int) -> None:
    check_power_of_two("block_tokens", block_tokens, 1, 256)
    check_power_of_two("block_heads", block_heads, 1, 256)
    check_power_of_two("num_warps", num_warps, 1, 32)
    if (elements := block_tokens * block_heads * 2 * block_pairs(rotary_dim)) > MAX_TILE:
        raise InputError(
            f"config: block_tokens and block_heads make a tile of {elements}; the limit is {MAX_TILE}"
        )


def default_tile(tokens: int, q_heads: int, kv_heads: int, rotary_dim: int) -> dict[str, Any]:
    """Few elements a thread while latency is what counts; then enough to spread the cost of the angles."""
    heads = q_heads + kv_heads
    elements = 512 if tokens * heads * rotary_dim < _FILLS_THE_DEVICE else 2048
    rows = elements // (2 * block_pairs(rotary_dim))
    block_heads = min(rows, _power_of_two(heads), 128)
    return {"block_tokens": min(rows // block_heads, 8), "block_heads": block_heads, "num_warps": 2}


def shortlist(shape: Shape, device: Device) -> list[Config]:
    """Tiles that the shape fills, with 8 to 64 elements a thread: more spill, fewer repeat the angles."""
    heads = _power_of_two(shape["q_heads"] + shape["kv_heads"])
    # A narrow head is tiled as one of 64 would be, which leaves it a choice.
    width = max(2 * block_pairs(shape["rotary_dim"]), 64)
    small = shape["tokens"] * heads * width < _FILLS_THE_DEVICE
    least_heads, least_elements = (1, 2) if small else (min(heads, 8), 8)
    tiles = [
        Config(block_tokens=tokens, block_heads=block_heads, num_warps=warps)
        for tokens, block_heads, warps in itertools.product(*ROPE.space.values())
        if tokens <= min(_power_of_two(shape["tokens"]), 2 if small else 8)
        and least_heads <= block_heads <= max(heads, 4)
        and least_elements <= tokens * block_heads * width // (32 * warps) <= (32 if small else 64)
    ]
    default = default_tile(shape["tokens"], shape["q_heads"], shape["kv_heads"], shape["rotary_dim"])
    return list(dict.fromkeys([Config(default), *tiles]))
