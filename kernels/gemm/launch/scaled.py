"""Plans for the warp-specialised kernel of two FP8 operands."""

from torch import Tensor

from tiletune.kernels.common.chaining import chain_options
from tiletune.kernels.formats.operand import format_of
from tiletune.kernels.gemm.launch import scaling, specialised, variants
from tiletune.kernels.gemm.launch.descriptors import Blocks
from tiletune.kernels.gemm.launch.plan import Descriptor, Plan, Pointer
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.schedules import FP8_STEP, SPECIALISED, Knobs, suits_scaled


def supports(problem: Problem, knobs: Knobs) -> bool:
    if knobs.block_k != FP8_STEP or not (
        suits_scaled(format_of(problem.a), problem.b_format) and specialised.can_move(problem)
    ):
        return False
    return (
        problem.b.values.stride(-2) == 1  # the FP8 tensor cores read only along K
        and all(_last_place(operand.scales) < 1 << 31 for operand in (problem.a, problem.b))
        and (problem.gate is None or _can_gate(problem, knobs))
    )


def _last_place(scales: Tensor) -> int:
    return sum((side - 1) * stride for side, stride in zip(scales.shape, scales.stride(), strict=True))


def _can_gate(problem: Problem, knobs: Knobs) -> bool:
    """A tile's gates share one scale in each step, and its ups another."""
    is_apart = problem.gate is not None and not problem.gate.interleaved
    return problem.b_format.block[1] is None or (is_apart and problem.n % (knobs.block_n // 2) == 0)


def can_quantize(problem: Problem, knobs: Knobs) -> bool:
    """Whether it takes `out_scales`: a warpgroup then holds one whole block of each of its rows."""
    is_wide = knobs.schedule in SPECIALISED and knobs.block_n == 2 * FP8_STEP
    return is_wide and problem.n % 16 == 0 and supports(problem, knobs)


def plan(problem: Problem, knobs: Knobs) -> Plan:
    from tiletune.kernels.gemm.device.specialised.scaled.kernel import scaled_kernel  # needs a tested Gluon

    variant, counts = variants.variant_of(problem, knobs), variants.count_tiles(problem, knobs)
    half, gathers, out_scales = knobs.block_m // 2, variant.gathers, problem.out_scales
    width = knobs.block_n // max(problem.result_dtype.itemsize, 2)  # of a staging buffer
    counters = 1 + counts.programs if variant.pieces else 1
    arguments = {
        **variants.problem_arguments(problem),
        **variants.scratch_arguments(knobs, counts.programs, counters),
        **scaling.scale_arguments(problem),
        "a": Pointer("a") if gathers else None,
        "a_0": problem.a.values.stride(0) if gathers else None,
        "a_tma": None if gathers else Descriptor("a", Blocks(half, FP8_STEP, 1, for_gluon=True)),
        "b_tma": Descriptor("b", Blocks(FP8_STEP, knobs.block_n, 0, for_gluon=True, gate=problem.gate)),
        "out_tma": Descriptor("out", Blocks(half, width, 1, for_gluon=True)),
        "out_scales": None if out_scales is None else Pointer("out_scales"),
        **{f"out_scales_{dim}": None if out_scales is None else out_scales.stride(dim) for dim in (0, 1)},
        "row_tiles": counts.row_tiles,
        "band": knobs.band,
        "split_k": knobs.split_k,
        "V": variants.at_compile_time(variant),
    }
    options = {"num_warps": 4} | chain_options(problem.chained)
    return Plan(scaled_kernel, (counts.programs, 1, 1), arguments, options)
