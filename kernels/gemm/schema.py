"""The GEMMs' shapes and knobs. Free of torch."""

from collections.abc import Sequence
from typing import Any

from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import MAX_LIST, Field
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.schema import Schema
from tiletune.kernels.epilogue.fields import ACTIVATION, DTYPE, OUT_DTYPE, SOURCE, with_out_dtype
from tiletune.kernels.formats.fields import A_FORMAT, FORMAT, PLAIN, check_mxfp4, format_fields, formats_in
from tiletune.kernels.gemm.schedules import SCHEDULES, STACK_SCHEDULES, is_legal, stack_objection

MAX_SIDE = 2**31 - 2**16  # rows and columns are counted in 32 bits, with room for a last tile
MAX_GROUPS = MAX_LIST

LIST_SPACE: dict[str, tuple[Any, ...]] = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "block_k": (32, 64, 128, 256),
    "split_k": (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5, 6, 7, 8, 9, 10, 12),
    "band": (4, 8, 16),
    "swap": (False, True),
}
_ONLY_FEW_ROWS = {
    "block_m": (1, 8),
    "block_n": (1, 2, 4, 8),
    "block_k": (512, 1024, 2048, 4096, 8192),
    "num_warps": (1, 2),
    "num_stages": (1,),
}
# Every value that a candidate or a default can have. A tune searches the cost model's shortlist, not this.
SPACE: dict[str, tuple[Any, ...]] = {
    **{knob: (*values, *_ONLY_FEW_ROWS.get(knob, ())) for knob, values in LIST_SPACE.items()},
    "band": (*LIST_SPACE["band"], 64),
    "tma": (False, True),
    "schedule": tuple(SCHEDULES),
}
STACK_SPACE: dict[str, tuple[Any, ...]] = {**LIST_SPACE, "band": (2, 4, 8, 16), "schedule": STACK_SCHEDULES}

_LAYOUTS = ("nn", "nt", "tn", "tt")
_COMMON = (
    DTYPE,
    Field("layout", "str", "nt", choices=_LAYOUTS),
    Field("tf32", "bool", False),
    ACTIVATION,
    Field("bias", "bool", False),
    SOURCE,
    OUT_DTYPE,
)


def _side(name: str, **more: Any) -> Field:
    return Field(name, maximum=MAX_SIDE, **more)


def _canonical(
    values: dict[str, Any], ms: Sequence[int], ns: Sequence[int], ks: Sequence[int]
) -> dict[str, Any]:
    """One spelling for what a call cannot tell apart: a lone row or column is in both layouts."""
    a = values["layout"][0] if any(min(sides) > 1 for sides in zip(ms, ks, strict=True)) else "n"
    b = values["layout"][1] if any(min(sides) > 1 for sides in zip(ks, ns, strict=True)) else "t"
    return with_out_dtype(values | {"layout": a + b, "tf32": values["tf32"] and values["dtype"] == "f32"})


def _complete_dense(values: dict[str, Any]) -> dict[str, Any]:
    whole = _canonical(values, [values["m"]], [values["n"]], [values["k"]])
    rows, weights = formats_in({f.name: whole.pop(f.name, None) for f in (A_FORMAT, FORMAT)})
    if rows != PLAIN and (rows.kind, weights.kind, values["dtype"]) != ("fp8", "fp8", "bf16"):
        raise InputError("a_format must be FP8, with a format that is FP8 too and dtype=bf16")
    if weights.kind == "mxfp4":  # its blocks run along K in layout t, and along N in layout n
        whole["layout"], side = whole["layout"][0] + values["layout"][1], "kn"[values["layout"][1] == "n"]
        check_mxfp4(values["dtype"], side, values[side])
    return whole | format_fields(format=weights, a_format=rows)


def _with_sum(values: dict[str, Any], kernel: str, side: str) -> dict[str, Any]:
    """The groups' own sizes along `side` give their number and their sum."""
    if (sizes := values.get(f"{side}s")) is not None:
        for name, value in {"groups": len(sizes), side: _side(side).parse(sum(sizes))}.items():
            if values.setdefault(name, value) != value:
                raise InputError(f"{name} is {values[name]}, but {side}s makes it {value}")
    elif "groups" not in values or side not in values:
        raise InputError(f"{kernel} needs {side}s=ROWS,ROWS,... or else both groups= and {side}=")
    return _complete_dense(values)


def _complete_grouped(values: dict[str, Any]) -> dict[str, Any]:
    return _with_sum(values, "grouped_gemm", "m")


def _complete_ragged_k(values: dict[str, Any]) -> dict[str, Any]:
    return _with_sum(values, "grouped_gemm_ragged_k", "k")


def _suits_stack(knobs: Config, shape: Shape) -> bool:
    return stack_objection(knobs, shape) is None


def _complete_list(values: dict[str, Any]) -> dict[str, Any]:
    sides = values["ms"], values["ns"], values["ks"]
    if len(set(map(len, sides))) > 1:
        raise InputError(f"ms, ns and ks must be equally long, not {', '.join(str(len(s)) for s in sides)}")
    return _canonical(values, *sides)


GROUPED = Schema(
    "grouped_gemm",
    (
        _side("ms", kind="ints", required=False, hidden=True),
        Field("groups", required=False, minimum=1, maximum=MAX_GROUPS),
        _side("m", required=False),
        _side("n"),
        _side("k"),
        *_COMMON,
        FORMAT,
        A_FORMAT,
    ),
    SPACE,
    nearest=("groups", "m", "n", "k"),
    target="tiletune.kernels.gemm.tunable:GROUPED_GEMM",
    where=is_legal,
    complete=_complete_grouped,
)
DENSE = Schema(
    "gemm",
    (_side("m"), _side("n"), _side("k"), *_COMMON, FORMAT, A_FORMAT),
    SPACE,
    nearest=("m", "n", "k"),
    target="tiletune.kernels.gemm.tunable:GEMM",
    where=is_legal,
    complete=_complete_dense,
)
LISTED = Schema(
    "grouped_gemm_list",
    (_side("ms", kind="ints"), _side("ns", kind="ints"), _side("ks", kind="ints"), *_COMMON),
    LIST_SPACE,
    nearest=("ms", "ns", "ks"),
    target="tiletune.kernels.gemm.tunable:GROUPED_GEMM_LIST",
    complete=_complete_list,
)
RAGGED_K = Schema(
    "grouped_gemm_ragged_k",
    (
        _side("ks", kind="ints", required=False, hidden=True),
        Field("groups", required=False, minimum=1, maximum=MAX_GROUPS),
        _side("m"),
        _side("n"),
        _side("k", required=False),
        *(Field("layout", "str", "tn", choices=_LAYOUTS) if f.name == "layout" else f for f in _COMMON),
        Field("gather", "str", "none", choices=("none", "a", "b")),
    ),
    STACK_SPACE,
    nearest=("groups", "m", "n", "k"),
    target="tiletune.kernels.gemm.tunable:GROUPED_GEMM_RAGGED_K",
    where=_suits_stack,
    complete=_complete_ragged_k,
)
BATCHED = Schema(
    "grouped_gemm_batched",
    (Field("groups", minimum=1, maximum=MAX_GROUPS), _side("m"), _side("n"), _side("k"), *_COMMON),
    STACK_SPACE,
    nearest=("groups", "m", "n", "k"),
    target="tiletune.kernels.gemm.tunable:GROUPED_GEMM_BATCHED",
    where=_suits_stack,
    complete=_complete_dense,
)
SCHEMAS = (GROUPED, RAGGED_K, BATCHED, DENSE, LISTED)
