"""Checks of the arguments of `rope_`."""

from typing import Any

import torch
from torch import Tensor

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.checks import FLOATS, check_tensor, check_writable
from tiletune.kernels.common.overlap import check_pair_apart
from tiletune.kernels.common.scalars import whole_number
from tiletune.kernels.rope.scaling import Scaling, check_scaling, partial_width
from tiletune.kernels.rope.schema import STYLES, check_width

MAX_OFFSET = 2**40


def check_heads(q: Any, k: Any) -> None:
    check_tensor("q", q, FLOATS, (None, None, None))
    check_writable("q", q)
    if k is not None:
        check_tensor("k", k, (q.dtype,), (q.shape[0], None, q.shape[2]), q.device)
        check_writable("k", k)


def check_apart(q: Tensor, k: Tensor | None, positions: Tensor | None, cos_sin: Tensor | None) -> None:
    if k is not None:
        check_pair_apart("k", k, "q", q)
    for name, read in (("positions", positions), ("cos_sin", cos_sin)):
        if read is not None:
            check_pair_apart("q", q, name, read)
            if k is not None:
                check_pair_apart("k", k, name, read)


def choose_style(style: Any, scaling: Any) -> str:
    """A Hugging Face mapping does not say how its model pairs elements, and most differ from the default."""
    if style is None:
        if check_scaling(scaling):
            raise InputError(
                'style must be given with scaling: "half" for most Hugging Face models, '
                'or "interleaved" for one that pairs adjacent elements'
            )
        return "interleaved"
    if style not in STYLES:
        raise InputError(f"style must be {' or '.join(map(repr, STYLES))}, not {style!r}")
    return style


def check_positions(q: Tensor, positions: Any, offset: Any) -> int:
    offset = whole_number("offset", offset, 0, MAX_OFFSET)
    if positions is not None:
        check_tensor("positions", positions, (torch.int32, torch.int64), (q.shape[0],), q.device)
        if offset:
            raise InputError("give positions or offset, not both")
    return offset


def check_table(cos_sin: Tensor, rows_needed: int, base: float | None, scaling: Scaling | None) -> None:
    if base is not None or scaling:
        raise InputError(f"give cos_sin or {'scaling' if base is None else 'base'}, not both")
    if rows_needed > len(cos_sin):
        raise InputError(f"cos_sin has {len(cos_sin)} rows, but offset and the tokens need {rows_needed}")


def rotary_width(q: Tensor, rotary_dim: Any, scaling: Any, cos_sin: Any) -> int:
    """The width that `rotary_dim`, `scaling` and `cos_sin` agree on, or else the whole head's."""
    head_dim = q.shape[2]
    width = None if rotary_dim is None else whole_number("rotary_dim", rotary_dim)
    if (partial := partial_width(check_scaling(scaling), head_dim)) is not None:
        if width not in (None, partial):
            raise InputError(
                f"rotary_dim is {width}, but partial_rotary_factor in scaling makes it {partial}"
            )
        width = partial
    if cos_sin is not None:
        check_tensor("cos_sin", cos_sin, (torch.float32,), (None, width), q.device)
        if width is None and (cos_sin.shape[1] % 2 or cos_sin.shape[1] > head_dim):
            raise InputError(f"cos_sin is {cos_sin.shape[1]} wide; it must be even and at most {head_dim}")
        width = cos_sin.shape[1]
    width = head_dim if width is None else width
    check_width(width, head_dim)
    return width
