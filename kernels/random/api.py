"""`fill_random_`, and its torch operator."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tiletune.kernels.common.operators import (
    check_operands,
    decode_config,
    encode_config,
    fronts,
    kernel_operator,
    needs_operator,
)
from tiletune.kernels.random import tunable

_LIMB = 2**32


@fronts(tunable.fill_random)
def fill_random_(
    out: torch.Tensor,
    *,
    seed: int | None = None,
    key: int | None = None,
    offset: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    config: Mapping[str, Any] | None = None,
) -> torch.Tensor:
    """Fills `out` and returns it. Element j, in row-major order, depends only on the key and `offset + j`.

    Give `seed`, any integer, which is hashed into a good key; or `key`, which is used as it is. uint32 and
    int32 take whole words. Floats are uniform from `low` to `high`, and rounding can reach either end.
    A float is `fma(signed word, (high − low)·2⁻³², (low + high)/2)` in f32, rounded to its dtype.
    `key` and `offset` are below 2⁶⁴, and the counter wraps.
    """
    if needs_operator(out):
        check_operands(out=out)
        _operator(out, _split(seed), _split(key), _split(offset), low, high, encode_config(config))
    else:
        tunable.fill_random(out, seed=seed, key=key, offset=offset, low=low, high=high, config=config)
    return out


def _split(number: int | None) -> list[int] | None:
    """An operator's integers are int64, so a larger one travels in limbs, the lowest first."""
    if number is None:
        return None
    limbs = []
    while not -(2**63) <= number < 2**63:
        limbs.append(number % _LIMB)
        number //= _LIMB
    return [*limbs, number]


def _join(limbs: Sequence[int] | None) -> int | None:
    return None if limbs is None else sum(limb * _LIMB**place for place, limb in enumerate(limbs))


@kernel_operator("tiletune::fill_random_", "out")
def _operator(
    out: torch.Tensor,
    seed: Sequence[int] | None,
    key: Sequence[int] | None,
    offset: Sequence[int] | None,
    low: float,
    high: float,
    config: str | None,
) -> None:
    tunable.fill_random(
        out,
        seed=_join(seed),
        key=_join(key),
        offset=_join(offset),
        low=low,
        high=high,
        config=decode_config(config),
    )
