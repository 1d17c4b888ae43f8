"""The expert layer's shapes and knobs. Free of torch."""

from collections.abc import Mapping
from typing import Any

from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.schema import Schema
from tiletune.kernels.epilogue import fields
from tiletune.kernels.formats.fields import FORMAT, FP8_ROWS, Format, check_mxfp4, format_fields, parse_format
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
_GEMM_SPACE = gemm.SPACE | {"num_warps": (*gemm.SPACE["num_warps"], 16)}
SPACE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(SWITCHES, (True, False)),
    **{f"{step}_{knob}": _GEMM_SPACE[knob] for step in GEMMS for knob in GEMM_KNOBS},
}


def knobs_of(step: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of one GEMM that `config` holds, under the GEMM's own names."""
    return {knob: config[f"{step}_{knob}"] for knob in GEMM_KNOBS if f"{step}_{knob}" in config}


def weights_format(step: str, shape: Mapping[str, Any]) -> Format:
    field = "down_format" if step == "down" and "down_format" in shape else "format"
    return parse_format(shape.get(field), field)


def gemm_fields(step: str, shape: Shape) -> dict[str, Any]:
    """A GEMM's own shape fields, but for its sizes."""
    weights = weights_format(step, shape)
    found = {name: shape[name] for name in ("dtype", "layout", "tf32")} | format_fields(format=weights)
    if weights.kind == "fp8" and shape["quantize_rows"]:
        found |= {"dtype": "bf16", "a_format": str(FP8_ROWS)}
    return found


def unsorted_schedule(shape: Shape) -> str | None:
    """That of both GEMMs where the layer goes unsorted, or None where its formats never do."""
    up, down = (weights_format(step, shape) for step in GEMMS)
    if up.kind == down.kind == "mxfp4":
        return "direct" if shape["dtype"] == "bf16" else None
    if up.kind == down.kind == "fp8":
        suits = shape["hidden"] % 16 == shape["width"] % 16 == 0 and schedules.suits_rowwise(up, down)
        return "rowwise" if suits else None
    return "rowwise" if up.kind == down.kind == "plain" else None


def may_go_unsorted(shape: Shape) -> bool:
    """Unsorted, an expert's weights are read again for each token that chose it."""
    slots = shape["tokens"] * shape["top_k"]
    if 0 in (slots, shape["hidden"], shape["width"]) or not unsorted_schedule(shape):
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
            "sort=false needs weights that are plain, FP8 in runs of 16, or MXFP4 with rows of bf16; "
            "one token, or at most half as many choices in all as there are experts; "
            f"and at most {_MOST_UNSORTED_CHOICES} choices for a token "
            f"and {_MOST_UNSORTED_SLOTS} in all"
        )
    if not sort and not (config.get("gather", True) and config.get("fuse", True)):
        return "sort=false needs gather and fuse to be true"
    for step in GEMMS:
        knobs = {"schedule": "tiled" if sort else unsorted_schedule(shape)} | knobs_of(step, config)
        if not sort and unsorted_schedule(shape) == "direct":
            if knobs["schedule"] != "direct":
                return f"{step}_schedule must be direct where sort is false, for MXFP4 weights"
        elif (knobs["schedule"] == "rowwise") == sort:
            return f"{step}_schedule must be rowwise where sort is false, and only there"
        if knobs["schedule"] == "rowwise" and config.get(f"{step}_block_n", 1) > 8:
            return f"for the {step} GEMM, schedule rowwise needs block_n to be at most 8"
        if reason := schedules.objection(knobs, Shape(gemm_fields(step, shape)) if sort else None):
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
    whole = values | {"gated": gated, "layout": layout, "tf32": values["tf32"] and values["dtype"] == "f32"}
    return _with_formats(whole, values["layout"])


def _with_formats(values: dict[str, Any], layout: str) -> dict[str, Any]:
    up, down = (weights_format(step, values) for step in GEMMS)
    quantizes = values.get("quantize_rows", True)
    rest = {name: v for name, v in values.items() if name not in ("format", "down_format", "quantize_rows")}
    for step, weights in zip(GEMMS, (up, down), strict=True):
        if weights.kind == "mxfp4":
            if layout != "nt":
                raise InputError("MXFP4 weights need layout=nt: their blocks run along what is summed")
            side = "hidden" if step == "up" else "width"
            check_mxfp4(values["dtype"], side, values[side])
    return (
        rest
        | format_fields(format=up)
        | ({} if down == up else {"down_format": str(down)})
        | ({"quantize_rows": quantizes} if "fp8" in (up.kind, down.kind) else {})
    )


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
        FORMAT,
        Field("down_format", "str", required=False),  # only where it is not the first GEMM's
        Field("quantize_rows", "bool", required=False),  # only with FP8 weights, and then true by default
    ),
    SPACE,
    nearest=_SIZES,
    target="tiletune.kernels.experts.tunable:EXPERTS",
    where=lambda config, shape: objection(config, shape) is None,
    complete=_complete,
)
SCHEMAS = (EXPERTS,)
