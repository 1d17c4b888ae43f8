"""Plans for the warp-specialised kernel."""

import torch
import triton

from tiletune.autotune.declare.runtime import describe
from tiletune.kernels.common.chaining import chain_options
from tiletune.kernels.common.launching import triton_is_tested
from tiletune.kernels.formats.operand import stored
from tiletune.kernels.gemm.launch import variants
from tiletune.kernels.gemm.launch.descriptors import Blocks, can_describe, describable
from tiletune.kernels.gemm.launch.plan import Descriptor, Plan, Pointer
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.schedules import MOST_GROUPS, Knobs

_MOST_GATHERED = 8192  # elements in a stage: for more, the gatherer has too few registers
_STAGING_BYTES = 8192  # four such buffers fit beside four stages of a 128×256×64 tile


def supports(problem: Problem, knobs: Knobs) -> bool:
    return problem.a.itemsize == 2 and can_move(problem)


def can_move(problem: Problem) -> bool:
    """Whether the loader can fetch these operands, and a warpgroup store the result."""
    a, out, (a_fits, b_fits) = stored(problem.a), problem.output(), describable(problem)
    return (
        triton_is_tested()  # Gluon is experimental, and changes with each release
        and describe(problem.a.device).arch == "sm_90"
        and a.stride(1) == 1
        and (a_fits if problem.rows is None else _can_gather(a))
        and b_fits
        and can_describe(out, 1)
        and problem.n * out.itemsize % 16 == 0  # a TMA store writes whole runs of 16 bytes
        and problem.groups <= MOST_GROUPS
        and problem.m * triton.cdiv(problem.b.shape[-1], 64) < 1 << 30  # tiles are counted in 32 bits
    )


def _can_gather(a: torch.Tensor) -> bool:
    """The gatherer copies 16 bytes at a time, and counts them in 32 bits."""
    return (
        can_describe(a, 1)
        and a.shape[1] * a.itemsize % 16 == 0
        and len(a) * a.stride(0) * a.itemsize < 1 << 35
    )


def _ends_narrow(problem: Problem, knobs: Knobs) -> bool:
    width = knobs.block_n // problem.per_output
    return knobs.schedule == "paired" and problem.n > width and 0 < problem.n % width <= width // 2


def plan(problem: Problem, knobs: Knobs) -> Plan:
    from tiletune.kernels.gemm.device.specialised.kernel import specialised_kernel  # needs a tested Gluon

    if problem.rows is not None and (parts := knobs.block_m * knobs.block_k // _MOST_GATHERED) > 1:
        knobs = knobs._replace(block_k=knobs.block_k // parts, num_stages=knobs.num_stages * parts)
    variant, counts = variants.variant_of(problem, knobs), variants.count_tiles(problem, knobs)
    half = knobs.block_m // 2
    width = min(
        _STAGING_BYTES // (half * problem.result_dtype.itemsize), knobs.block_n // problem.per_output // 2
    )
    gathers = variant.gathers
    narrow_blocks = Blocks(
        knobs.block_k, knobs.block_n // 2, variant.b_unit, for_gluon=True, gate=problem.gate
    )
    arguments = {
        **variants.problem_arguments(problem),
        **variants.scratch_arguments(knobs, counts.programs, 1 + counts.programs if variant.pieces else 1),
        "a": Pointer("a") if gathers else None,
        "a_0": problem.a.stride(0) if gathers else None,
        "a_tma": None if gathers else Descriptor("a", Blocks(half, knobs.block_k, 1, for_gluon=True)),
        "b_tma": Descriptor(
            "b", Blocks(knobs.block_k, knobs.block_n, variant.b_unit, for_gluon=True, gate=problem.gate)
        ),
        "narrow_tma": Descriptor("b", narrow_blocks) if _ends_narrow(problem, knobs) else None,
        "NARROW": variants.at_compile_time(variant._replace(block_n=knobs.block_n // 2)),
        "out_tma": Descriptor("out", Blocks(half, width, 1, for_gluon=True)),
        "row_tiles": counts.row_tiles,
        "band": knobs.band,
        "split_k": knobs.split_k,
        "V": variants.at_compile_time(variant),
    }
    return Plan(
        specialised_kernel,
        (counts.programs, 1, 1),
        arguments,
        {"num_warps": 4} | chain_options(problem.chained),
    )
