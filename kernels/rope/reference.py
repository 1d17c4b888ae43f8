"""RoPE in plain torch, with angles in f64."""

import torch

from tiletune.kernels.rope.arguments import rotary_width
from tiletune.kernels.rope.scaling import Frequencies, Scaling, frequencies

_CHUNK = 1 << 24


def cos_sin_table(positions: torch.Tensor, turning: Frequencies, rotary_dim: int) -> torch.Tensor:
    """[positions, rotary_dim] in f64: cosines, then sines."""
    pair = torch.arange(rotary_dim // 2, dtype=torch.float64, device=positions.device)
    plain = turning.base ** (-2 * pair / rotary_dim)
    share = (turning.kept + turning.per_pair * pair + turning.per_radian * plain).clamp(0, 1)
    angles = positions[:, None] * torch.lerp(plain / turning.factor, plain, share) / turning.divisor
    return turning.amplitude * torch.cat([angles.cos(), angles.sin()], dim=1)


def rotated(heads: torch.Tensor, table: torch.Tensor, style: str) -> torch.Tensor:
    """The elements of `heads` that turn, turned by each token's row of `table`, in the table's precision."""
    cos, sin = table[:, None, :].chunk(2, dim=2)
    turning = heads[..., : table.shape[1]]
    x, y = turning.chunk(2, dim=2) if style == "half" else (turning[..., 0::2], turning[..., 1::2])
    parts = [x * cos - y * sin, x * sin + y * cos]
    return torch.cat(parts, dim=2) if style == "half" else torch.stack(parts, dim=3).flatten(2)


def rope_reference(
    q: torch.Tensor,
    k: torch.Tensor | None = None,
    *,
    positions: torch.Tensor | None = None,
    offset: int = 0,
    base: float | None = None,
    scaling: Scaling | None = None,
    cos_sin: torch.Tensor | None = None,
    rotary_dim: int | None = None,
    style: str = "interleaved",
) -> None:
    width = rotary_width(q, rotary_dim, scaling, None) if cos_sin is None else cos_sin.shape[1]
    turning = frequencies(base, scaling or {}, width)
    positions = torch.arange(len(q), device=q.device) + offset if positions is None else positions
    for heads in (q, k):
        if heads is not None and heads.numel():
            step = max(_CHUNK // heads[0].numel(), 1)
            for part, at in zip(heads.split(step), positions.split(step), strict=True):
                table = cos_sin_table(at, turning, width) if cos_sin is None else cos_sin[at].double()
                part[..., :width] = rotated(part, table, style)
