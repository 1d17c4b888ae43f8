"""Plans for the rowwise kernel."""

from collections.abc import Mapping
from typing import Any

import triton

from tiletune.autotune.declare.runtime import describe
from tiletune.kernels.common.launching import loads_together, triton_is_tested
from tiletune.kernels.formats.fp8 import FP8
from tiletune.kernels.formats.operand import format_of
from tiletune.kernels.formats.rows import has_fp8
from tiletune.kernels.gemm.device.rowwise import rowwise_kernel
from tiletune.kernels.gemm.launch import scaling, variants
from tiletune.kernels.gemm.launch.plan import Plan
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.schedules import FP8_STEP, Knobs, suits_rowwise

_RESIDENT_WARPS = 16  # at 128 registers
_MOST_COLUMNS = 8  # without the tensor cores
_MOST_GRID_SIDE = 65_535  # but for the first


def supports(problem: Problem, knobs: Knobs) -> bool:
    """It reads through pointers, so any strides and any device will do."""
    in_runs = problem.k > 0 and problem.k % 16 == 0 and suits_rowwise(format_of(problem.a), problem.b_format)
    return in_runs or not problem.is_quantised


def wave_columns(weights: FP8, rows: int, knobs: Mapping[str, Any]) -> int | None:
    """How many columns of the weights [..., N, K] the device takes at once. None prefetches nothing."""
    device = describe(weights.device)
    if knobs["num_stages"] == 1 or weights.values.stride(-1) != 1 or not has_fp8(weights.device):
        return None
    programs = (device.multiprocessors or 1) * _RESIDENT_WARPS // knobs["num_warps"]
    return triton.cdiv(programs, rows) * knobs["block_n"]


def _can_use_mma(problem: Problem, knobs: Knobs) -> bool:
    if not (isinstance(problem.a, FP8) and triton_is_tested() and describe(problem.a.device).arch == "sm_90"):
        return False
    variant = variants.variant_of(problem, knobs)
    runs_along_k = (variant.a_unit, variant.b_unit, variant.a_align, variant.b_align) == (1, 0, 16, 16)
    in_blocks = variant.a_scale_k % FP8_STEP == variant.b_scale_k % FP8_STEP == 0
    return runs_along_k and in_blocks and knobs.block_k >= FP8_STEP * knobs.num_warps


def plan(problem: Problem, knobs: Knobs) -> Plan:
    kernel = rowwise_kernel
    if knobs.block_n > _MOST_COLUMNS and _can_use_mma(problem, knobs):
        from tiletune.kernels.gemm.device.rowwise_mma import (
            rowwise_mma_kernel as kernel,  # needs a tested Gluon
        )
    else:
        knobs = knobs._replace(block_n=min(knobs.block_n, _MOST_COLUMNS))
    across = triton.cdiv(problem.n, knobs.block_n)
    layers = triton.cdiv(across, _MOST_GRID_SIDE)
    arguments = {
        **variants.problem_arguments(problem),
        **variants.operand_arguments(problem),
        **scaling.scale_arguments(problem),
        "wave": wave_columns(problem.b.mT, problem.m, knobs._asdict()) if problem.is_quantised else None,
        "V": variants.at_compile_time(variants.variant_of(problem, knobs)),
    }
    options = {"num_warps": knobs.num_warps, "num_stages": 1} | loads_together(problem.a.device)
    return Plan(kernel, (problem.m, triton.cdiv(across, layers), layers), arguments, options)
