"""`rope_`, and its torch operator."""

import ast
from collections.abc import Mapping
from typing import Any

import torch

from tiletune.kernels.common.operators import (
    check_operands,
    constant,
    decode_config,
    encode_config,
    fronts,
    kernel_operator,
    needs_operator,
)
from tiletune.kernels.rope import tunable
from tiletune.kernels.rope.arguments import check_heads
from tiletune.kernels.rope.scaling import Scaling, check_scaling


@fronts(tunable.rope)
def rope_(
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
    config: Mapping[str, Any] | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Rotates `q` and `k`, each [tokens, heads, dim], in place, and returns them.

    Pair i of token t turns by p·base^(−2i/rotary_dim), where p is `offset + t` or `positions[t]`. A pair is
    elements (2i, 2i+1) in style "interleaved", the default, and (i, i + rotary_dim/2) in style "half".
    `scaling` is a Hugging Face `rope_scaling` or `rope_parameters`, and needs a `style`. `cos_sin`, an f32
    table [positions, rotary_dim] of cosines and then sines, stands for both `base` and `scaling`.
    """
    if needs_operator(q, k, positions, cos_sin):
        check_operands(q=q, k=k, positions=positions, cos_sin=cos_sin)
        check_heads(q, k)
        scaling_text, config_text = _encode_scaling(check_scaling(scaling)), encode_config(config)
        _operator(q, k, positions, offset, base, scaling_text, cos_sin, rotary_dim, style, config_text)
    else:
        tunable.rope(
            q,
            k,
            positions=positions,
            offset=offset,
            base=base,
            scaling=scaling,
            cos_sin=cos_sin,
            rotary_dim=rotary_dim,
            style=style,
            config=config,
        )
    return q, k


def _encode_scaling(scaling: Scaling) -> str:
    """An operator cannot take a mapping, so it takes the mapping's literal."""
    return "{" + ", ".join([f"{name!r}: {constant(value)!r}" for name, value in scaling.items()]) + "}"


@kernel_operator("tiletune::rope_", "q", "k")
def _operator(
    q: torch.Tensor,
    k: torch.Tensor | None,
    positions: torch.Tensor | None,
    offset: int,
    base: float | None,
    scaling: str,
    cos_sin: torch.Tensor | None,
    rotary_dim: int | None,
    style: str | None,
    config: str | None,
) -> None:
    tunable.rope(
        q,
        k,
        positions=positions,
        offset=offset,
        base=base,
        scaling=ast.literal_eval(scaling),
        cos_sin=cos_sin,
        rotary_dim=rotary_dim,
        style=style,
        config=decode_config(config),
    )
