"""`rope_` as the tuner sees it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tiletune.autotune.declare.baselines import Prepared
from tiletune.autotune.declare.tunable import Keywords, tunable
from tiletune.kernels.rope.arguments import check_heads, choose_style, rotary_width
from tiletune.kernels.rope.launcher import launch_rope
from tiletune.kernels.rope.reference import cos_sin_table, rope_reference, rotated
from tiletune.kernels.rope.scaling import DEFAULT_BASE, Frequencies, Scaling
from tiletune.kernels.rope.schema import ROPE
from tiletune.kernels.rope.tiles import default_tile, shortlist


def _inputs(
    device: torch.device,
    tokens: int,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    rotary_dim: int,
    dtype: torch.dtype,
    style: str,
) -> tuple[Any, ...]:
    """Far enough into a context that an angle formed in f32 would fail the check."""
    q, k = (torch.randn(tokens, heads, head_dim, dtype=dtype, device=device) for heads in (q_heads, kv_heads))
    return q, k if kv_heads else None, Keywords(offset=1_000_003, rotary_dim=rotary_dim, style=style)


def _key(
    q: torch.Tensor,
    k: torch.Tensor | None = None,
    *,
    scaling: Scaling | None = None,
    cos_sin: torch.Tensor | None = None,
    rotary_dim: int | None = None,
    style: str | None = None,
    **angles: Any,
) -> dict[str, Any]:
    check_heads(q, k)
    tokens, q_heads, head_dim = q.shape
    return {
        "tokens": tokens,
        "q_heads": q_heads,
        "kv_heads": 0 if k is None else k.shape[1],
        "head_dim": head_dim,
        "rotary_dim": rotary_width(q, rotary_dim, scaling, cos_sin),
        "dtype": q.dtype,
        "style": choose_style(style, scaling),
    }


def _rotate_all(tensors: list[torch.Tensor], table: torch.Tensor, style: str) -> list[torch.Tensor]:
    return [rotated(heads, table, style).to(heads.dtype) for heads in tensors]


def _peer(
    rotate: Callable[..., Any],
    q: torch.Tensor,
    k: torch.Tensor | None,
    offset: int,
    rotary_dim: int,
    style: str,
) -> Callable[[], Any]:
    """Torch at its best: with a ready table, and writing new tensors, which saves it a copy back."""
    positions = torch.arange(len(q), device=q.device) + offset
    table = cos_sin_table(positions, Frequencies(DEFAULT_BASE), rotary_dim).float()
    return functools.partial(rotate, [q] if k is None else [q, k], table, style)


def _compiled(q: torch.Tensor, k: torch.Tensor | None, **options: Any) -> Callable[[], Any]:
    # Past its limit of recompilations, which a suite of shapes reaches, torch.compile would run eagerly.
    torch.compiler.reset()
    call = _peer(torch.compile(_rotate_all, dynamic=False, fullgraph=True), q, k, **options)
    call()
    return call


def _bytes(tokens: int, q_heads: int, kv_heads: int, rotary_dim: int, dtype: torch.dtype) -> int:
    return 2 * tokens * (q_heads + kv_heads) * rotary_dim * dtype.itemsize


rope = tunable(
    schema=ROPE,
    inputs=_inputs,
    reference=rope_reference,
    key=_key,
    default=default_tile,
    shortlist=shortlist,
    bytes=_bytes,
    baselines={
        "eager": Prepared(functools.partial(_peer, _rotate_all)),
        "torch.compile": Prepared(_compiled, slow=True),
    },
    served_by="tiletune.kernels.rope.api:rope_",
)(launch_rope)
