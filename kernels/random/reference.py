"""Squares in plain torch, whose int64 arithmetic wraps as the generator's does."""

import torch

from tiletune.kernels.random.arguments import as_signed, choose_key

_CHUNK = 1 << 22


def _swap(x: torch.Tensor) -> torch.Tensor:
    return (x << 32) | ((x >> 32) & 0xFFFFFFFF)


def _signed_words(counters: torch.Tensor, key: int) -> torch.Tensor:
    y = counters * key
    z = y + key
    x = _swap(y * y + y)
    x = _swap(x * x + z)
    x = _swap(x * x + y)
    return (x * x + z) >> 32


def fill_reference(
    out: torch.Tensor,
    *,
    seed: int | None = None,
    key: int | None = None,
    offset: int = 0,
    low: float = 0.0,
    high: float = 1.0,
) -> None:
    key = as_signed(choose_key(seed, key))
    scale, centre = torch.tensor([(high - low) / 2**32, (low + high) / 2], dtype=torch.float32).tolist()
    target = out if out.is_floating_point() else out.view(torch.int32)
    values = target.new_empty(target.numel())
    for start in range(0, len(values), _CHUNK):
        part = values[start : start + _CHUNK]
        words = _signed_words(torch.arange(len(part), device=out.device) + as_signed(offset + start), key)
        # The product of two f32 is exact in f64, as it is inside an fma.
        part.copy_((words.float().double() * scale + centre).float() if out.is_floating_point() else words)
    target.copy_(values.view(out.shape))
