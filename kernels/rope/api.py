"""The public `rope_`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._C._autograd import CreationMeta, _get_creation_meta

from tiletune.kernels.common.checks import GradientError, is_real
from tiletune.kernels.common.operators import check_operands, encode_config, fronts, needs_operator
from tiletune.kernels.common.training import wants_gradient
from tiletune.kernels.rope import operators, tunable
from tiletune.kernels.rope.arguments import check_apart, check_heads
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

    `scaling` may hold `rope_theta` and `partial_rotary_factor`. Its other keys depend on `rope_type`:

    - "linear" needs `factor`.
    - "llama3" needs `factor`, `low_freq_factor`, `high_freq_factor` and `original_max_position_embeddings`.
    - "yarn" needs `factor` and `original_max_position_embeddings`. It may have `beta_fast`, `beta_slow`,
      `truncate`, `attention_factor`, and `mscale` with `mscale_all_dim`.
    - "proportional" may have `factor`. Its `partial_rotary_factor` is the share of the whole head's pairs
      that turn. Gemma 4 has a mapping for each kind of layer: pass `rope_parameters["full_attention"]`.
    """
    is_followed = wants_gradient(q, k, cos_sin)
    if is_followed or needs_operator(q, k, positions, cos_sin):
        with torch.no_grad():
            check_operands(q=q, k=k, positions=positions, cos_sin=cos_sin)
        scaling_text, config_text = operators.encode_scaling(check_scaling(scaling)), encode_config(config)
        others = positions, offset, base, scaling_text, cos_sin, rotary_dim, style, config_text
        if is_followed:
            _with_gradients(q, k, others)
        else:
            operators.in_place(q, k, *others)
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


def _with_gradients(q: torch.Tensor, k: torch.Tensor | None, others: tuple[Any, ...]) -> None:
    """Autograd cannot follow one write to two views, so each is turned apart and copied back."""
    positions, _, _, _, cos_sin, *_ = others
    given = {"q": q} if k is None else {"q": q, "k": k}
    with torch.no_grad():
        check_heads(q, k)
    if all(is_real(tensor) for tensor in (q, k, positions, cos_sin) if tensor is not None):
        check_apart(q, k, positions, cos_sin)
        for name, heads in given.items():
            _check_followable(name, heads)
    # The table's gradient reads the heads as they were.
    inputs = [heads.clone() if wants_gradient(cos_sin) else heads for heads in given.values()]
    results = [operators.rotated(heads, *others, False) for heads in inputs]
    for heads, result in zip(given.values(), results, strict=True):
        heads.copy_(result)


def _check_followable(name: str, heads: torch.Tensor) -> None:
    """What torch would refuse only at the copy, when `q` may have been written."""
    if not heads.requires_grad:
        return
    if (heads if heads._base is None else heads._base).is_leaf:
        raise GradientError(
            f"{name} is a leaf that requires a gradient, or a view of one: rotate its clone()"
        )
    if heads._base is not None and _get_creation_meta(heads) != CreationMeta.DEFAULT:
        raise GradientError(
            f"{name} is a view that autograd cannot follow a write to, as those of split() and chunk() are: "
            "take it by indexing, as in qkv[:, :heads]"
        )
