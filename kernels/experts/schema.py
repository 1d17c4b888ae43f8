"""The expert layer's shapes and knobs. Free of torch."""

from collections.abc import Mapping
from typing import Any

from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.schema import Schema
from tiletune.kernels.epilogue import fields
from tiletune.kernels.gemm import schedules
from tiletune.kernels.gemm import schema as gemm

CLAMPED_SWIGLU = "clamped_swiglu"
ACTIVATIONS = (*fields.ACTIVATIONS, CLAMPED_SWIGLU)
MAX_WIDTH = 2**20
_MOST_UNSORTED_CHOICES, _MOST_UNSORTED_SLOTS = 16, 256

GEMMS = ("up", "down")
GEMM_KNOBS = (
    "schedule",
    "block_m",
    "block_n",
    "block_k",
    "split_k",
    "num_warps",
    "num_stages",
    "band",
    "tma",
)
SWITCHES = ("sort", "gather", "fuse", "chain")
_GEMM_SPACE = gemm.SPACE | {"num_warps": (*gemm.SPACE["num_warps"], 2)}
SPACE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(SWITCHES, (True, False)),
    **{f"{step}_{knob}": _GEMM_SPACE[knob] for step in GEMMS for knob in GEMM_KNOBS},
}


def knobs_of(step: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of one GEMM that `config` holds, under the GEMM's own names."""
    return {knob: config[f"{step}_{knob}"] for knob in GEMM_KNOBS if f"{step}_{knob}" in config}


def may_go_unsorted(shape: Shape) -> bool:
    """Unsorted, an expert's weights are read again for each token that chose it."""
    slots = shape["tokens"] * shape["top_k"]
    if 0 in (slots, shape["hidden"], shape["width"]):
        return False
    is_few = shape["tokens"] <= 1 or 2 * slots <= shape["experts"]
    return is_few and shape["top_k"] <= _MOST_UNSORTED_CHOICES and slots <= _MOST_UNSORTED_SLOTS


def is_sorted(config: Mapping[str, Any]) -> bool:
    """Where `sort` is not given, a GEMM's knobs may tell."""
    rowwise = (config.get(f"{s}_schedule") == "rowwise" or config.get(f"{s}_block_m") == 1 for s in GEMMS)
    return config.get("sort", not any(rowwise))


def objection(config: Mapping[str, Any], shape: Shape) -> str | None:
    """Why no configuration can hold these knobs, which may be only some, or None where one can."""
    sort = is_sorted(config)
    if not sort and not may_go_unsorted(shape):
        return (
            "sort=false needs one token, or at most half as many choices in all as there are experts; "
            f"and at most {_MOST_UNSORTED_CHOICES} choices for a token and {_MOST_UNSORTED_SLOTS} in all"
        )
    if not sort and not (config.get("gather", True) and config.get("fuse", True)):
        return "sort=false needs gather and fuse to be true"
    for step in GEMMS:
        knobs = {"schedule": "tiled" if sort else "rowwise"} | knobs_of(step, config)
        if (knobs["schedule"] == "rowwise") == sort:
            return f"{step}_schedule must be rowwise where sort is false, and only there"
        if reason := schedules.objection(knobs, shape if sort else None):
            return f"for the {step} GEMM, {reason}"
    return None


def check_sizes(tokens: int, experts: int, top_k: int, hidden: int, width: int) -> None:
    if not 1 <= experts <= gemm.MAX_GROUPS:
        raise InputError(f"there are {experts} experts; there must be 1 to {gemm.MAX_GROUPS}")
    if tokens > gemm.MAX_SIDE or tokens * top_k > gemm.MAX_SIDE:
        raise InputError(
            f"there are {tokens} tokens with {top_k} choices; the limit is {gemm.MAX_SIDE} in all"
        )
    if hidden > MAX_WIDTH or width > MAX_WIDTH:
        raise InputError(f"an expert's down weights are {hidden}×{width}; no side may pass {MAX_WIDTH}")


def _complete(values: dict[str, Any]) -> dict[str, Any]:
    check_sizes(*(values[name] for name in _SIZES))
    gated = values["gated"] or values["width"] == 0
    if not gated and (values["interleaved"] or values["activation"] == CLAMPED_SWIGLU):
        raise InputError(f"interleaved=true and activation={CLAMPED_SWIGLU} need gated=true")
    # A lone row or column is in both layouts.
    layout = values["layout"] if min(values["hidden"], values["width"] * (1 + gated)) > 1 else "nt"
    return values | {"gated": gated, "layout": layout, "tf32": values["tf32"] and values["dtype"] == "f32"}


_SIZES = ("tokens", "experts", "top_k", "hidden", "width")
EXPERTS = Schema(
    "experts",
    (
        *map(Field, _SIZES),
        fields.DTYPE,
        Field("layout", "str", "nt", choices=("nt", "nn")),
        Field("tf32", "bool", False),
        Field("activation", "str", "silu", choices=ACTIVATIONS),
        Field("gated", "bool", True),
        Field("interleaved", "bool", False),
        Field("bias", "bool", False),
    ),
    SPACE,
    nearest=_SIZES,
    target="tiletune.kernels.experts.tunable:EXPERTS",
    where=lambda config, shape: objection(config, shape) is None,
    complete=_complete,
)
SCHEMAS = (EXPERTS,)
