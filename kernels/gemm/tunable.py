"""The GEMMs, declared to the tuner."""

from collections.abc import Callable
from typing import Any

from tiletune.autotune.declare.tunable import Tunable, tunable
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.schema import Schema
from tiletune.kernels.gemm import schema
from tiletune.kernels.gemm.arguments import check_problem, common_fields, split_list
from tiletune.kernels.gemm.launch import launcher
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.tuning import baselines, choices, inputs, model, reference, stacks


def _key(problem: Problem, grouped: bool) -> dict[str, Any]:
    check_problem(problem, grouped)
    sizes = {"m": problem.m, "n": problem.n, "k": problem.k}
    return ({"groups": problem.groups} if grouped else {}) | sizes | common_fields([problem])


def _ragged_k_key(a: Any, b: Any, offs: Any, **options: Any) -> dict[str, Any]:
    problem = Problem(a, b, offs, **options)
    gather = "a" if problem.a_index is not None else "b" if problem.b_index is not None else "none"
    return _key(problem, grouped=True) | {"gather": gather}


def _list_key(a_list: Any, b_list: Any, **options: Any) -> dict[str, Any]:
    if not (problems := split_list(a_list, b_list, **options)):
        raise InputError("a_list is empty")
    ms, ns, ks = zip(*((problem.m, problem.n, problem.k) for problem in problems), strict=True)
    return {"ms": ms, "ns": ns, "ks": ks} | common_fields(problems)


def _flops(shape: Shape) -> float:
    return sum(2.0 * m * n * k for m, n, k in model.sizes_of(shape))


def _bytes(shape: Shape) -> float:
    return model.bytes_of(shape, model.sizes_of(shape))


def _declare(face: Schema, launch: Callable[..., Any], **options: Any) -> Tunable:
    shared = {"tolerance": reference.tolerance, "default": choices.default, "shortlist": choices.shortlist}
    return tunable(schema=face, flops=_flops, bytes=_bytes, **shared, **options)(launch)  # type: ignore[arg-type]


GROUPED_GEMM = _declare(
    schema.GROUPED,
    launcher.grouped_gemm,
    inputs=inputs.grouped_gemm,
    reference=reference.grouped_gemm,
    key=lambda a, b, offs, **options: _key(Problem(a, b, offs, **options), grouped=True),
    baselines=baselines.GROUPED,
    served_by="tiletune.kernels.gemm.api:grouped_gemm",
)
_FOR_STACKS: dict[str, Any] = {
    "tolerance": stacks.tolerance,
    "default": stacks.default,
    "shortlist": stacks.shortlist,
    "flops": stacks.flops,
    "bytes": stacks.bytes_moved,
    "reference": reference.stacked_gemm,
    "served_by": "tiletune.kernels.gemm.api:grouped_gemm",
}
GROUPED_GEMM_RAGGED_K = tunable(
    schema=schema.RAGGED_K,
    inputs=inputs.ragged_k,
    key=_ragged_k_key,
    baselines=baselines.RAGGED_K,
    **_FOR_STACKS,
)(launcher.grouped_gemm)
GROUPED_GEMM_BATCHED = tunable(
    schema=schema.BATCHED,
    inputs=inputs.batched,
    key=lambda a, b, offs=None, **options: _key(Problem(a, b, offs, **options), grouped=True),
    baselines=baselines.BATCHED,
    **_FOR_STACKS,
)(launcher.grouped_gemm)
GEMM = _declare(
    schema.DENSE,
    launcher.gemm,
    inputs=inputs.gemm,
    reference=reference.gemm,
    key=lambda a, b, **options: _key(Problem(a, b, **options), grouped=False),
    baselines=baselines.DENSE,
    served_by="tiletune.kernels.gemm.api:gemm",
)
GROUPED_GEMM_LIST = _declare(
    schema.LISTED,
    launcher.grouped_gemm_list,
    inputs=inputs.grouped_gemm_list,
    reference=reference.grouped_gemm_list,
    key=_list_key,
    baselines=baselines.LISTED,
    served_by="tiletune.kernels.gemm.api:grouped_gemm_list",
)


def call_of(problem: Problem, grouped: bool) -> tuple[Tunable, list[Any], dict[str, Any]]:
    """The kernel that runs a problem, and the problem as its arguments. It must not cut N."""
    check_problem(problem, grouped)
    options = problem._asdict()
    args = [options.pop(name) for name in ("a", "b", "offs")]
    if not grouped:
        return GEMM, args[:2], options
    if not problem.is_stacked:
        return GROUPED_GEMM, args, options
    return GROUPED_GEMM_BATCHED if problem.offs is None else GROUPED_GEMM_RAGGED_K, args, options
