"""Plans for the two kernels that take MXFP4 weights and bf16 rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from tiletune.autotune.declare.runtime import describe
from tiletune.kernels.common.chaining import chain_options
from tiletune.kernels.common.launching import triton_is_tested
from tiletune.kernels.common.relaunch import Changing, TensorMaps
from tiletune.kernels.formats.mxfp4 import MXFP4
from tiletune.kernels.formats.mxfp4_layout import ATOM, ATOM_BYTES, ATOM_SCALES, STRIP
from tiletune.kernels.gemm.launch import variants
from tiletune.kernels.gemm.launch.descriptors import Blocks, can_describe
from tiletune.kernels.gemm.launch.plan import Descriptor, Late, Plan, Pointer, Scales
from tiletune.kernels.gemm.launch.strides import rows_are_aligned
from tiletune.kernels.gemm.problem import Gate, Problem
from tiletune.kernels.gemm.schedules import MOST_GROUPS, Knobs
from tiletune.kernels.gemm.tuning.mxfp4 import direct_registers, most_stages, part_of

_LINE = 128  # bytes that TMA swizzles together
_MOST_GRID_SIDE = 65_535  # but for the first
_MOST_LOADS = 8  # of 16 bytes of weights, that a thread has in flight


def can_decode(rows: Tensor, weights: MXFP4, gate: Gate | None) -> bool:
    """Whether both kernels can read these, where `weights` is [G,N,K]."""
    _, n, k = weights.shape
    return (
        triton_is_tested()  # Gluon is experimental, and changes with each release
        and describe(rows.device).arch == "sm_90"
        and rows.dtype == torch.bfloat16
        and k > 0
        and rows.stride(1) == 1
        and rows_are_aligned(rows, 1)
        and not weights.is_transposed
        and (gate is None or gate.interleaved or n % (2 * STRIP) == 0)
    )


def _supports(problem: Problem) -> bool:
    return (
        can_decode(problem.a, problem.weights.mT, problem.gate)
        and problem.groups <= MOST_GROUPS
        and problem.m * triton.cdiv(problem.b.shape[-1], STRIP) < 1 << 30  # tiles are counted in 32 bits
    )


def supports_direct(problem: Problem, knobs: Knobs) -> bool:
    return _supports(problem) and variants.count_tiles(problem, knobs).row_tiles <= _MOST_GRID_SIDE


def supports_staged(problem: Problem, knobs: Knobs) -> bool:
    out, weights = problem.output(), problem.weights
    return (
        _supports(problem)
        and problem.rows is None
        and all(can_describe(tensor, 1) for tensor in (problem.a, weights.values, weights.scales, out))
        and problem.n * out.itemsize % 16 == 0  # a TMA store writes whole runs of 16 bytes
    )


def for_portable(knobs: Knobs) -> Knobs:
    """What takes the place of either kernel's knobs."""
    block_m = min(max(knobs.block_m, 16), 128)
    return Knobs(block_m, 64, 64, 1, 4, 3, knobs.band, swap=block_m < 64)


def direct_tile(block_n: int, block_k: int, warps: int, gate: Gate | None) -> tuple[int, int]:
    """Its strips, and the atoms of each that a warp loads at a time."""
    strips = max(block_n // STRIP, 1 if gate is None or gate.interleaved else 2)
    return strips, max(1, min(block_k // (ATOM * warps), _MOST_LOADS // strips))


def direct_options(strips: int, depth: int, rows: int, warps: int) -> dict[str, int]:
    """With no limit on registers, ptxas takes more than it needs, and fewer programs fit."""
    return {"num_warps": warps, "maxnreg": min(direct_registers(strips, depth, rows), 2048 // warps)}


def plan_direct(problem: Problem, knobs: Knobs) -> Plan:
    from tiletune.kernels.gemm.device.mxfp4.direct import direct_kernel  # needs a tested Gluon

    strips, depth = direct_tile(knobs.block_n, knobs.block_k, knobs.num_warps, problem.gate)
    knobs = knobs._replace(block_n=STRIP * strips, block_k=ATOM * knobs.num_warps * depth)
    knobs = knobs._replace(num_stages=1, swap=True)
    counts, weights = variants.count_tiles(problem, knobs), problem.weights
    arguments = {
        **variants.problem_arguments(problem),
        **{"a": Pointer("a"), "b": Pointer("b"), "b_scales": Scales("b")},
        **{
            "a_0": problem.a.stride(0),
            "b_0": weights.values.stride(0),
            "b_scales_0": weights.scales.stride(0),
        },
        "row_tiles": counts.row_tiles,
        "V": variants.at_compile_time(variants.variant_of(problem, knobs)),
        "HALF_ATOM": problem.k % ATOM > 0,
    }
    options = direct_options(strips, depth, knobs.block_m, knobs.num_warps) | chain_options(problem.chained)
    return Plan(direct_kernel, (counts.tiles // counts.row_tiles, counts.row_tiles, 1), arguments, options)


@dataclass(frozen=True)
class _Strips(Late):
    """A descriptor of B's codes, or of its scales, in blocks of `strips` by `atoms`."""

    of_scales: bool
    strips: int
    atoms: int

    def read(self, problem: Problem) -> Any:
        from triton.experimental.gluon.language import NVMMASharedLayout
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        if self.of_scales:
            tensor, box, swizzle = problem.weights.scales, [self.atoms * ATOM_SCALES], 0
        else:
            tensor = problem.weights.values.unflatten(-1, (-1, _LINE))
            box, swizzle = [self.atoms * ATOM_BYTES // _LINE, _LINE], _LINE
        layout = NVMMASharedLayout(swizzle, 8, rank=tensor.ndim)
        return TensorDescriptor.from_tensor(tensor, [1, self.strips, *box], layout)

    def for_relaunch(self, problem: Problem, layouts: Iterator[dict[str, Any]]) -> list[Any]:
        maps, source = TensorMaps(self.read(problem), next(layouts)), Problem._fields.index("b")
        of_scales = Changing(source, lambda b: maps[b.scales.data_ptr()])
        return [of_scales if self.of_scales else Changing(source, maps=maps), *maps.sizes_and_strides]


def plan_staged(problem: Problem, knobs: Knobs) -> Plan:
    from tiletune.kernels.gemm.device.mxfp4.staged import staged_kernel  # needs a tested Gluon

    is_apart = problem.gate is not None and not problem.gate.interleaved
    tile, width = (knobs.block_m, knobs.block_n, knobs.block_k), 64 // problem.per_output
    # A winner may meet a wider output than it was tuned on. Gates meet their ups in shared memory, as f32.
    most = most_stages(*tile, 2 * width * problem.result_dtype.itemsize + 256 * is_apart)
    knobs = knobs._replace(num_stages=min(knobs.num_stages, most), num_warps=4, swap=True)
    counts, height = variants.count_tiles(problem, knobs), part_of(knobs.block_m)
    strips, atoms = knobs.block_n // STRIP // (1 + is_apart), knobs.block_k // ATOM
    counters = counts.programs * knobs.block_n // 64 if knobs.split_k > 1 else 1
    arguments = {
        **variants.problem_arguments(problem),
        **variants.scratch_arguments(knobs, counts.programs, counters),
        "a_tma": Descriptor("a", Blocks(height, ATOM, 1, for_gluon=True)),
        "b_tma": _Strips(False, strips, atoms),
        "scales_tma": _Strips(True, strips, atoms),
        "out_tma": Descriptor("out", Blocks(height, width, 1, for_gluon=True)),
        "row_tiles": counts.row_tiles,
        "band": knobs.band,
        "split_k": knobs.split_k,
        "V": variants.at_compile_time(variants.variant_of(problem, knobs)),
    }
    del arguments["row_index"]
    options = {"num_warps": 4} | chain_options(problem.chained)
    return Plan(staged_kernel, (counts.programs, 1, 1), arguments, options)
