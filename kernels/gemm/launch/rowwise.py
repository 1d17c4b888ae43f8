"""Plans for the rowwise kernel."""

import triton

from tiletune.kernels.common.launching import loads_together
from tiletune.kernels.formats.operand import format_of
from tiletune.kernels.gemm.device.rowwise import rowwise_kernel
from tiletune.kernels.gemm.launch import scaling, variants
from tiletune.kernels.gemm.launch.plan import Plan
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.schedules import Knobs, suits_rowwise

_MOST_GRID_SIDE = 65_535  # but for the first


def supports(problem: Problem, knobs: Knobs) -> bool:
    """It reads through pointers, so any strides and any device will do."""
    in_runs = problem.k % 16 == 0 and suits_rowwise(format_of(problem.a), problem.b_format)
    return in_runs or not problem.is_quantised


def plan(problem: Problem, knobs: Knobs) -> Plan:
    across = triton.cdiv(problem.n, knobs.block_n)
    layers = triton.cdiv(across, _MOST_GRID_SIDE)
    arguments = {
        **variants.problem_arguments(problem),
        **variants.operand_arguments(problem),
        **scaling.scale_arguments(problem),
        "V": variants.at_compile_time(variants.variant_of(problem, knobs)),
    }
    options = {"num_warps": knobs.num_warps, "num_stages": 1} | loads_together(problem.a.device)
    return Plan(rowwise_kernel, (problem.m, triton.cdiv(across, layers), layers), arguments, options)
