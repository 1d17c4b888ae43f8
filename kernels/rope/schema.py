"""The fields and knobs of `rope`. Free of torch."""

from typing import Any

from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.schema import Schema
from tiletune.kernels.epilogue.fields import DTYPE

STYLES = ("interleaved", "half")
MAX_BLOCK_PAIRS = 128
MAX_TILE = 1 << 16  # elements


def check_width(rotary_dim: int, head_dim: int) -> None:
    if rotary_dim % 2 or not min(2, head_dim) <= rotary_dim <= head_dim:
        raise InputError(f"rotary_dim must be even and from 2 to head_dim, {head_dim}, not {rotary_dim}")


def _with_rotary_dim(values: dict[str, Any]) -> dict[str, Any]:
    values = {"rotary_dim": values["head_dim"], **values}
    check_width(values["rotary_dim"], values["head_dim"])
    return values


ROPE = Schema(
    name="rope",
    fields=(
        Field("tokens", maximum=2**31 - 1),
        Field("q_heads", maximum=2**20),
        Field("kv_heads", default=0, maximum=2**20),
        Field("head_dim", maximum=2**20),
        Field("rotary_dim", required=False, maximum=2**20),
        DTYPE,
        Field("style", "str", "interleaved", choices=STYLES),
    ),
    space={
        "block_tokens": (1, 2, 4, 8),
        "block_heads": (1, 2, 4, 8, 16, 32, 64, 128),
        "num_warps": (1, 2, 4, 8),
    },
    nearest=("tokens", "q_heads", "kv_heads"),
    target="tiletune.kernels.rope.tunable:rope",
    where_expression=(
        f"config['block_tokens'] * config['block_heads'] * min(shape['rotary_dim'], {2 * MAX_BLOCK_PAIRS})"
        f" <= {MAX_TILE}"
    ),
    complete=_with_rotary_dim,
)
SCHEMAS = (ROPE,)
