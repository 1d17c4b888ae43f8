"""What the kernels' plans share: the compile-time choices, and the arguments that have one name in all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tiletune.kernels.common.launching import multiprocessors
from tiletune.kernels.epilogue.arguments import Factor, activation_name
from tiletune.kernels.formats.mxfp4 import MXFP4
from tiletune.kernels.formats.operand import Operand, stored
from tiletune.kernels.gemm.device.types import Variant
from tiletune.kernels.gemm.launch.counters import zeroed_counters
from tiletune.kernels.gemm.launch.plan import Number, Pointer, Workspace
from tiletune.kernels.gemm.launch.scaling import with_formats
from tiletune.kernels.gemm.launch.strides import alignment, unit_dimension
from tiletune.kernels.gemm.problem import Gate, Problem
from tiletune.kernels.gemm.schedules import Knobs


def make_variant(problems: Sequence[Problem], knobs: Knobs, groups: int) -> Variant:
    """Every problem has its `out` by now. `groups` is 0 for a dense GEMM."""
    first, a, b = problems[0], [stored(p.a) for p in problems], [_in_memory(p.b) for p in problems]
    results = [t for p in problems for t in (p.out, p.read_source, p.bias) if t is not None]
    a_unit, b_unit = unit_dimension(a, 1), unit_dimension(b, 0)
    out_unit = 1 if unit_dimension(results, 1) == 1 else -1
    # Few sizes, and few numbers of pieces, so that shapes and splits share compiles.
    most_groups = 0 if groups == 0 else 32 if groups <= 32 else max(128, 1 << (groups - 1).bit_length())
    variant = Variant(
        block_m=knobs.block_m,
        block_n=knobs.block_n,
        block_k=knobs.block_k,
        stages=knobs.num_stages,
        swap=knobs.swap,
        pieces=max(pieces for pieces in (0, 2, 4, 16) if pieces <= knobs.split_k),
        schedule=knobs.schedule,
        a_unit=a_unit,
        b_unit=b_unit,
        out_unit=out_unit,
        a_align=alignment(a, a_unit),
        b_align=alignment(b, b_unit),
        out_align=alignment(results, out_unit),
        groups=most_groups,
        lanes=max(32, most_groups // 8),  # within one warp, a search needs no barrier
        tf32=first.uses_tf32,
        activation=activation_name(first.activation),
        has_source=first.read_source is not None,
        has_bias=first.bias is not None,
        alpha_in_memory=isinstance(first.alpha, Tensor),
        beta_in_memory=isinstance(first.beta, Tensor),
        chained=first.chained,
        gathers=first.rows is not None,
    )
    if first.gate is not None:
        variant = _with_gate(variant, b[0], first.gate)
    return with_formats(variant, first) if first.is_quantised else variant


def _in_memory(b: Operand) -> Tensor:
    """B's stored values, over [K,N]. Those of MXFP4 are bytes."""
    return b.values.mT if isinstance(b, MXFP4) and b.is_transposed else stored(b)


def _with_gate(variant: Variant, b: Tensor, gate: Gate) -> Variant:
    return variant._replace(
        activation=gate.activation,
        b_align=variant.b_align if gate.interleaved else alignment(b.chunk(2, -1), variant.b_unit),
        per_output=2,
        interleaved=gate.interleaved,
        in_pairs=gate.interleaved and variant.b_unit != 0,
        gate_alpha=gate.alpha,
        gate_limit=gate.limit,
    )


def variant_of(problem: Problem, knobs: Knobs) -> Variant:
    return make_variant([problem], knobs, 0 if problem.offs is None else problem.groups)


def at_compile_time(choices: Any) -> Any:
    """A named tuple, as an argument whose every field is a constant."""
    return choices._make(map(tl.constexpr, choices))


class TileCounts(NamedTuple):
    """The most that any offsets can make, and the programs for them."""

    row_tiles: int
    tiles: int
    programs: int


def count_tiles(problem: Problem, knobs: Knobs) -> TileCounts:
    row_tiles = min(problem.m, (problem.m + problem.groups * (knobs.block_m - 1)) // knobs.block_m)
    tiles = row_tiles * triton.cdiv(problem.n, knobs.block_n // problem.per_output)
    programs = tiles * knobs.split_k
    if knobs.schedule != "tiled":
        programs = min(programs, multiprocessors(problem.a.device))
    return TileCounts(row_tiles, tiles, programs)


def scratch_arguments(knobs: Knobs, programs: int, counters: int) -> dict[str, Workspace | None]:
    sums = programs * knobs.block_m * knobs.block_n if knobs.split_k > 1 else 0
    return {
        "partials": Workspace(lambda out: out.new_empty(sums, dtype=torch.float32)) if sums else None,
        "counters": Workspace(lambda out: zeroed_counters(counters, out.device)) if counters else None,
    }


def factor_arguments(problem: Problem) -> dict[str, Any]:
    return _factor("alpha", problem.alpha) | _factor("beta", problem.beta)


def _factor(name: str, factor: Factor) -> dict[str, Any]:
    if isinstance(factor, Tensor):
        return {name: Pointer(name), f"{name}_0": factor.stride(0) if factor.numel() > 1 else 0}
    return {name: Number(name), f"{name}_0": 0}


def operand_arguments(problem: Problem) -> dict[str, Any]:
    """For a kernel that can read A and B through pointers."""
    return _strided("a", stored(problem.a)) | _strided("b", _in_memory(problem.weights))


def problem_arguments(problem: Problem) -> dict[str, Any]:
    """The sizes, the offsets, the output and the epilogue's."""
    bias = problem.bias if problem.bias is None or problem.offs is not None else problem.bias[None]
    return {
        **{"m": problem.m, "n": problem.n, "k": problem.k, "groups": problem.groups},
        **({"offs": None, "offs_0": 0} if problem.offs is None else _strided("offs", problem.offs)),
        "row_index": None if problem.rows is None else Pointer("rows"),
        **_strided("out", problem.out),
        **_strided("source", problem.read_source),
        **_strided("bias", bias),
        **factor_arguments(problem),
    }


def _strided(name: str, tensor: Tensor | None) -> dict[str, Any]:
    """The output stands in for a matrix that is not there."""
    pointer, strides = (Pointer("out"), (0, 0)) if tensor is None else (Pointer(name), tensor.stride())
    return {name: pointer} | {f"{name}_{dim}": stride for dim, stride in enumerate(strides)}
