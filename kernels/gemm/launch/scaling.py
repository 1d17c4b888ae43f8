"""How a quantised problem's scales are applied, and what that asks of its step along K."""

import math
from typing import Any

import torch

from tiletune.autotune.declare.runtime import describe
from tiletune.kernels.formats.fields import MXFP4_BLOCK
from tiletune.kernels.formats.operand import Quantised, format_of
from tiletune.kernels.gemm.device.types import Variant
from tiletune.kernels.gemm.launch.plan import Scales
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.schedules import FP8_STEP, Knobs

_LEAST_STEP = 32  # of an FP8 multiplication


def _shared_depth(problem: Problem) -> int:
    """The longest power of two along K that has one scale in both operands. 0 is all of K."""
    depth = math.gcd(format_of(problem.a).block[1] or 0, problem.b_format.block[1] or 0)
    return depth & -depth


def scaling_of(problem: Problem) -> str:
    """Scales multiply the "elements" before the product, each of its "steps", or only the "total"."""
    depth = _shared_depth(problem)
    if problem.b_format.kind == "mxfp4" or problem.dtype == torch.float32 or 0 < depth < _LEAST_STEP:
        return "elements"
    return "steps" if depth or isinstance(problem.a, Quantised) else "total"


def fitted(knobs: Knobs, problem: Problem) -> Knobs:
    """A tile cuts no block of MXFP4, and a step no scale's. Tiles of f32 take the shortest step, to fit."""
    scaling, is_mxfp4 = scaling_of(problem), problem.b_format.kind == "mxfp4"
    longest = knobs.block_k
    if scaling == "steps":
        longest = math.gcd(_shared_depth(problem), FP8_STEP)
    elif scaling == "elements" and not (is_mxfp4 and problem.dtype == torch.bfloat16):
        longest = _LEAST_STEP
    block_n = max(knobs.block_n, MXFP4_BLOCK) if is_mxfp4 and not problem.b.is_transposed else knobs.block_n
    return knobs._replace(block_n=block_n, block_k=max(min(knobs.block_k, longest), _LEAST_STEP))


def with_formats(variant: Variant, problem: Problem) -> Variant:
    rows, weights, device = format_of(problem.a), problem.b_format, describe(problem.a.device)
    precision = "ieee"
    if device.arch.startswith("sm_") and not device.simulated:
        # TF32 holds f16 and MXFP4 exactly. Three of its products make one of f32.
        precision = "tf32" if weights.kind == "mxfp4" or problem.uses_tf32 else "tf32x3"
    if weights.kind == "mxfp4":
        variant = variant._replace(b_unit=0 if problem.b.is_transposed else 1)
    return variant._replace(
        a_format=rows.kind,
        b_format=weights.kind,
        a_scale_m=rows.block[0] or 0,
        a_scale_k=rows.block[1] or 0,
        b_scale_n=weights.block[0] or 0,
        b_scale_k=weights.block[1] or 0,
        scaling=scaling_of(problem),
        precision=precision,
    )


def scale_arguments(problem: Problem) -> dict[str, Any]:
    """B's strides are over groups, K and N. Those of a plain operand are None, and so no parameters."""
    arguments = dict.fromkeys(("a_scales", "a_scales_0", "a_scales_1"))
    arguments |= dict.fromkeys(("b_scales", "b_scales_0", "b_scales_1", "b_scales_2"))
    for name, operand in ("a", problem.a), ("b", problem.weights):
        if isinstance(operand, Quantised):
            is_stored_across = operand.format.kind == "mxfp4" and operand.is_transposed
            strides = (operand.scales.mT if is_stored_across else operand.scales).stride()
            arguments[f"{name}_scales"] = Scales(name)
            arguments |= {f"{name}_scales_{dim}": stride for dim, stride in enumerate(strides)}
    return arguments
