"""The fields and knobs of the engines' expert kernels. The knobs have the names that their files use."""

from typing import Any

from tiletune.autotune.engines.counts import USUAL_COUNTS, served_ranges
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.schema import Schema

# Both GEMMs share BLOCK_SIZE_M, since they share one sorting of the tokens.
HEIGHTS = (8, 16, 32, 64, 128, 256)
TILE: dict[str, tuple[int, ...]] = {
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (32, 64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 32, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5, 6),
}
_SPACE: dict[str, tuple[Any, ...]] = {
    "BLOCK_SIZE_M": HEIGHTS,
    **TILE,
    "USE_TMA": (False, True),
    # None: as for the first GEMM.
    **{f"down_{knob}": (None, *values) for knob, values in TILE.items()},
    "down_USE_TMA": (False, True),
    # Whatever else an entry holds, as JSON, so that it is launched as it is written.
    "other_keys": (None,),
    "down_other_keys": (None,),
}
_MOST_TOKENS = 1 << 20
_FIELDS = (
    Field("experts", minimum=1, maximum=1 << 14),
    Field("width", minimum=1),
    Field("hidden", minimum=1),
    Field("top_k", minimum=1),
    Field("tokens", minimum=1, maximum=_MOST_TOKENS),
    Field("serves", "ints", required=False, minimum=1, maximum=2 * _MOST_TOKENS + 1),
    Field("dtype", "dtype", "bf16", choices=("bf16", "f16")),
    Field("fp8", "str", "none", choices=("none", "block", "channel", "tensor")),
    Field("block", "ints", required=False, minimum=16),
    Field("gated", "bool", True),
    Field("bias", "bool", False),
    Field("ep", default=1, minimum=1, maximum=1 << 10),
)


def _complete(shape: dict[str, Any]) -> dict[str, Any]:
    tokens, shared = shape["tokens"], shape.get("shared", 0)
    serves = shape.setdefault("serves", served_ranges([*USUAL_COUNTS, tokens])[tokens])
    if len(serves) != 2 or not serves[0] <= tokens <= serves[1]:
        raise InputError(f"serves must be the fewest and the most tokens of a range that holds {tokens}")
    if shape["fp8"] == "block":
        if len(shape.setdefault("block", (128, 128))) != 2:
            raise InputError("block must be two sizes, such as 128,128")
    elif "block" in shape:
        raise InputError("block goes with fp8=block")
    if shared and shape["ep"] > 1:
        raise InputError("a shared expert is not fused where ep is more than 1")
    if not 0 < shape["top_k"] - shared <= (shape["experts"] - shared) * shape["ep"]:
        raise InputError(f"top_k cannot be {shape['top_k']} with {shape['experts']} experts")
    return shape


def _schema(name: str, own: Field) -> Schema:
    target = f"tiletune.kernels.engines.{name}:{name.upper()}"
    return Schema(name, (*_FIELDS, own), _SPACE, (), target, complete=_complete)


VLLM = _schema("vllm_moe", Field("down_file", "bool", True))
SGLANG = _schema("sglang_moe", Field("shared", default=0))
SCHEMAS = (VLLM, SGLANG)
