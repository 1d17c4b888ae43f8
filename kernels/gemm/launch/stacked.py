"""Plans for the two kernels whose result is [G,M,N]."""

from dataclasses import dataclass
from typing import Any

import triton
from torch import Tensor

from tiletune.autotune.declare.runtime import describe
from tiletune.kernels.common.launching import multiprocessors, triton_is_tested
from tiletune.kernels.gemm.device.stacked import stacked_kernel
from tiletune.kernels.gemm.device.types import Variant
from tiletune.kernels.gemm.launch import variants
from tiletune.kernels.gemm.launch.descriptors import Blocks, can_describe
from tiletune.kernels.gemm.launch.plan import Descriptor, Plan, Pointer
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.schedules import Knobs

_SHARED_BYTES = 232_448 - 1024  # Hopper's, less the barriers


@dataclass(frozen=True)
class _Transposed(Descriptor):
    def read(self, problem: Problem) -> Any:
        return self.blocks.describe(getattr(problem, self.field).mT)


def plan(problem: Problem, knobs: Knobs) -> Plan:
    variant = variants.make_variant([problem], knobs, 0)
    if knobs.schedule == "tiled":
        return _tiled(problem, knobs, variant)
    if _can_specialise(problem, variant):
        return _specialised(problem, knobs, variant)
    return plan(problem, knobs._replace(schedule="tiled", num_warps=8))


def _tiles(problem: Problem, knobs: Knobs) -> int:
    return problem.groups * triton.cdiv(problem.m, knobs.block_m) * triton.cdiv(problem.n, knobs.block_n)


def _tiled(problem: Problem, knobs: Knobs, variant: Variant) -> Plan:
    tiles = _tiles(problem, knobs)
    programs = tiles * knobs.split_k
    arguments = {
        **_arguments(problem, knobs, variant),
        **variants.scratch_arguments(knobs, programs, tiles if variant.pieces else 0),
    }
    options = {"num_warps": knobs.num_warps, "num_stages": knobs.num_stages}
    return _plan(stacked_kernel, programs, arguments, options)


def _can_specialise(problem: Problem, variant: Variant) -> bool:
    out = problem.output()
    return (
        triton_is_tested()
        and describe(problem.a.device).arch == "sm_90"
        and problem.a.itemsize == 2
        and (problem.offs is None or (variant.a_unit, variant.b_unit) == (0, 1))
        and can_describe(problem.a, variant.a_unit)
        and can_describe(problem.b, variant.b_unit)
        and can_describe(out, 1)
        and problem.n * out.itemsize % 16 == 0  # a TMA store writes whole runs of 16 bytes
        and (problem.a_index is None or (problem.b_index is None and variant.a_align > 1))
        and (problem.b_index is None or variant.b_align > 1)
        and problem.k <= 1 << 30
    )


def _specialised(problem: Problem, knobs: Knobs, variant: Variant) -> Plan:
    from tiletune.kernels.gemm.device.specialised.stacked.kernel import specialised_stacked_kernel

    half, programs = knobs.block_m // 2, min(_tiles(problem, knobs), multiprocessors(problem.a.device))
    buffers, width = _staging(problem, knobs)
    a_tma = (
        Descriptor("a", Blocks(half, knobs.block_k, variant.a_unit, for_gluon=True))
        if problem.offs is None
        else _Transposed("a", Blocks(knobs.block_k, half, 1, for_gluon=True))
    )
    arguments = {
        **_arguments(problem, knobs, variant),
        **variants.scratch_arguments(knobs, programs, 1),
        "a_tma": a_tma,
        "b_tma": Descriptor("b", Blocks(knobs.block_k, knobs.block_n, variant.b_unit, for_gluon=True)),
        "out_tma": Descriptor("out", Blocks(half, width, 1, for_gluon=True)),
        "BUFFERS": buffers,
    }
    if not isinstance(problem.alpha, Tensor) and problem.alpha == 1:
        arguments["alpha"] = None  # multiplying by it would be half of the store's instructions
    return _plan(specialised_stacked_kernel, programs, arguments, {"num_warps": 4})


def _staging(problem: Problem, knobs: Knobs) -> tuple[int, int]:
    """A warpgroup's buffers for the store, and their width: all that the stages leave room for."""
    room = _SHARED_BYTES - knobs.num_stages * (knobs.block_m + knobs.block_n) * knobs.block_k * 2
    columns = room // (knobs.block_m * problem.result_dtype.itemsize)
    if columns >= knobs.block_n and problem.read_source is None:  # a whole source would not fit in registers
        return 1, knobs.block_n
    width = next((width for width in (64, 32) if 2 * width <= min(columns, knobs.block_n)), 16)
    return 2, width


def _plan(
    kernel: triton.JITFunction, programs: int, arguments: dict[str, Any], options: dict[str, int]
) -> Plan:
    return Plan(kernel, (programs, 1, 1), {name: arguments[name] for name in kernel.arg_names}, options)


def _arguments(problem: Problem, knobs: Knobs, variant: Variant) -> dict[str, Any]:
    """For both kernels, each of which takes some."""
    optional = ("offs", "a_index", "b_index")
    return {
        **{"m": problem.m, "n": problem.n, "k": problem.k, "groups": problem.groups},
        **{name: None if getattr(problem, name) is None else Pointer(name) for name in optional},
        "offs_0": 0 if problem.offs is None else problem.offs.stride(0),
        **_strided("a", problem.a, 3),
        **_strided("b", problem.b, 3),
        **_strided("out", problem.out, 3),
        **_strided("source", problem.read_source, 3),
        **_strided("bias", problem.bias, 2),
        **variants.factor_arguments(problem),
        "band": knobs.band,
        "split_k": knobs.split_k,
        "V": variants.at_compile_time(variant),
    }


def _strided(name: str, tensor: Tensor | None, count: int) -> dict[str, Any]:
    """A matrix that the groups share has 0 as its first stride. The output stands in for one that is None."""
    strides = (*[0] * count, *(() if tensor is None else tensor.stride()))[-count:]
    pointer = Pointer("out" if tensor is None else name)
    return {name: pointer} | {f"{name}_{dim}": stride for dim, stride in enumerate(strides)}
