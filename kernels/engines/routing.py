"""Which experts the tokens choose, and the sorting into blocks of rows that both engines' kernels read."""

from typing import NamedTuple

import torch

from tiletune.autotune.values.mappings import Shape

# The spread of the logarithm of an expert's load, as a top-k router gives it.
_SKEW = 0.9


class Blocks(NamedTuple):
    """A slot is one choice of one token. `slots` lists them by expert, each expert's padded to whole blocks.

    `experts` has each block's, and `used_rows` the length of the list. `row_of_slot` leads back into it.
    Both `slots` and `row_of_slot` are None where every slot has a block of its own.
    """

    slots: torch.Tensor | None
    experts: torch.Tensor
    used_rows: torch.Tensor
    row_of_slot: torch.Tensor | None = None


def choose_experts(shape: Shape) -> torch.Tensor:
    """[tokens, top_k], with -1 for another device's expert. Alike on every seed, so timings compare."""
    tokens, shared, devices = shape["tokens"], shape.get("shared", 0), shape["ep"]
    routed = shape["experts"] - shared
    total, generator = routed * devices, torch.Generator().manual_seed(0)
    quantiles = (torch.randperm(total, generator=generator) + 0.5) / total
    popularity = torch.exp(_SKEW * torch.special.ndtri(quantiles))
    ids = torch.multinomial(popularity.expand(tokens, total), shape["top_k"] - shared, generator=generator)
    # The layer waits for the busiest device.
    ids -= routed * torch.bincount(ids.flatten() // routed).argmax()
    ids[(ids < 0) | (ids >= routed)] = -1
    return torch.cat([ids, torch.arange(routed, routed + shared).expand(tokens, shared)], 1).int()


def sort_into_blocks(ids: torch.Tensor, block_rows: int, capacity: int, keep_remote: bool) -> Blocks:
    """The engines do this with compiled operators, whose time hardly depends on the configuration.

    `capacity` is the length that the engine gives the list, which sizes its grid.
    """
    buckets = ids.flatten().cpu().long() + 1
    order = buckets.argsort(stable=True)
    order = order if keep_remote else order[buckets[order] > 0]
    counts = torch.bincount(buckets[order])
    blocks = -(-counts // block_rows)
    padding = blocks * block_rows - counts
    rows = torch.arange(len(order)) + (padding.cumsum(0) - padding)[buckets[order]]
    slots = torch.full((capacity,), len(buckets)).index_put_((rows,), order)
    experts = torch.full((-(-capacity // block_rows),), -1)
    experts[: int(blocks.sum())] = torch.repeat_interleave(blocks) - 1
    row_of_slot = torch.zeros_like(buckets).index_put_((order,), rows)
    parts = slots, experts, blocks.sum(0, keepdim=True) * block_rows, row_of_slot
    return Blocks(*(part.to(ids.device, torch.int32) for part in parts))
