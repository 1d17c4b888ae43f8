"""`rope_` as torch operators: one that works in place, and one that has a backward pass."""

import ast
from typing import Any

import torch
from torch import Tensor

from tiletune.kernels.common.operators import constant, decode_config, kernel_operator
from tiletune.kernels.common.training import readable
from tiletune.kernels.rope import tunable
from tiletune.kernels.rope.scaling import Scaling


def encode_scaling(scaling: Scaling) -> str:
    """An operator cannot take a mapping, so it takes the mapping's literal."""
    return "{" + ", ".join([f"{name!r}: {constant(value)!r}" for name, value in scaling.items()]) + "}"


def _rotate(q: Tensor, k: Tensor | None, *arguments: Any) -> None:
    names = "positions", "offset", "base", "scaling", "cos_sin", "rotary_dim", "style", "config", "backwards"
    given = dict(zip(names, arguments, strict=True))
    given |= {"scaling": ast.literal_eval(given["scaling"]), "config": decode_config(given["config"])}
    tunable.rope(q, k, **given)


@kernel_operator("tiletune::rope_", "q", "k")
def in_place(
    q: Tensor,
    k: Tensor | None,
    positions: Tensor | None,
    offset: int,
    base: float | None,
    scaling: str,
    cos_sin: Tensor | None,
    rotary_dim: int | None,
    style: str | None,
    config: str | None,
) -> None:
    _rotate(q, k, positions, offset, base, scaling, cos_sin, rotary_dim, style, config, False)


@kernel_operator("tiletune::rope", result=lambda heads, *_: heads.new_empty(heads.shape))
def rotated(
    heads: Tensor,
    positions: Tensor | None,
    offset: int,
    base: float | None,
    scaling: str,
    cos_sin: Tensor | None,
    rotary_dim: int | None,
    style: str | None,
    config: str | None,
    backwards: bool,
) -> Tensor:
    out = heads.new_empty(heads.shape).copy_(heads)
    _rotate(out, None, positions, offset, base, scaling, cos_sin, rotary_dim, style, config, backwards)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    heads, positions, offset, base, scaling, cos_sin, *others = inputs
    ctx.numbers, ctx.others = (offset, base, scaling), others
    ctx.save_for_backward(heads if ctx.needs_input_grad[5] else None, positions, cos_sin)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """A rotation's transpose turns the other way."""
    (heads, positions, cos_sin), (rotary_dim, style, config, backwards) = ctx.saved_tensors, ctx.others
    found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        found[0] = rotated(
            readable(gradient), positions, *ctx.numbers, cos_sin, rotary_dim, style, config, not backwards
        )
    if heads is not None:
        if positions is None:
            positions = torch.arange(heads.shape[0], device=heads.device) + ctx.numbers[0]
        found[5] = _of_table(cos_sin, positions, heads, gradient, style == "half", backwards)
    return tuple(found)


def _of_table(
    table: Tensor, positions: Tensor, heads: Tensor, gradient: Tensor, in_halves: bool, backwards: bool
) -> Tensor:
    length, width = table.shape
    sides = (
        (slice(width // 2), slice(width // 2, width))
        if in_halves
        else (slice(0, width, 2), slice(1, width, 2))
    )
    x, y, dx, dy = (whole[..., side].float() for whole in (heads, gradient) for side in sides)
    of_sin = dx * y - dy * x if backwards else dy * x - dx * y
    rows = torch.cat([(dx * x + dy * y).sum(1), of_sin.sum(1)], 1)
    places = torch.where((positions >= 0) & (positions < length), positions, length)  # or a spare row
    return table.new_zeros(length + 1, width).index_put((places,), rows, accumulate=True)[:-1]


rotated.register_autograd(_backward, setup_context=_save)
