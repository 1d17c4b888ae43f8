"""The three GEMMs, declared to the tuner."""

from collections.abc import Callable
from typing import Any

from tiletune.autotune.declare.tunable import Tunable, tunable
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.schema import Schema
from tiletune.kernels.gemm import (
    baselines,
    choices,
    inputs,
    launcher,
    list_launcher,
    model,
    reference,
    schema,
)
from tiletune.kernels.gemm.arguments import Call, check_call, common_fields, split_list


def _key(call: Call, grouped: bool) -> dict[str, Any]:
    check_call(call, grouped)
    (m, k), n = call.a.shape, call.b.shape[-1]
    return ({"groups": call.groups} if grouped else {}) | {"m": m, "n": n, "k": k} | common_fields([call])


def _list_key(a_list: Any, b_list: Any, **options: Any) -> dict[str, Any]:
    if not (calls := split_list(a_list, b_list, **options)):
        raise InputError("a_list is empty")
    ms, ns, ks = zip(*((c.a.shape[0], c.b.shape[1], c.a.shape[1]) for c in calls), strict=True)
    return {"ms": ms, "ns": ns, "ks": ks} | common_fields(calls)


def _flops(shape: Shape) -> float:
    return sum(2.0 * m * n * k for m, n, k in model.problems_of(shape))


def _bytes(shape: Shape) -> float:
    return model.bytes_of(shape, model.problems_of(shape))


def _declare(face: Schema, launch: Callable[..., Any], **options: Any) -> Tunable:
    shared = {"tolerance": reference.tolerance, "default": choices.default, "shortlist": choices.shortlist}
    return tunable(schema=face, flops=_flops, bytes=_bytes, **shared, **options)(launch)  # type: ignore[arg-type]


GROUPED_GEMM = _declare(
    schema.GROUPED,
    launcher.grouped_gemm,
    inputs=inputs.grouped_gemm,
    reference=reference.grouped_gemm,
    key=lambda a, b, offs, **options: _key(Call(a, b, offs, **options), grouped=True),
    baselines=baselines.GROUPED,
    served_by="tiletune.kernels.gemm.api:grouped_gemm",
)
GEMM = _declare(
    schema.DENSE,
    launcher.gemm,
    inputs=inputs.gemm,
    reference=reference.gemm,
    key=lambda a, b, **options: _key(Call(a, b, **options), grouped=False),
    baselines=baselines.DENSE,
    served_by="tiletune.kernels.gemm.api:gemm",
)
GROUPED_GEMM_LIST = _declare(
    schema.LISTED,
    list_launcher.grouped_gemm_list,
    inputs=inputs.grouped_gemm_list,
    reference=reference.grouped_gemm_list,
    key=_list_key,
    baselines=baselines.LISTED,
    served_by="tiletune.kernels.gemm.api:grouped_gemm_list",
)
