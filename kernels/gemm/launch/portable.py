"""Plans for the portable kernel, which runs the schedules `tiled` and `persistent`."""

from collections.abc import Mapping
from typing import Any

from tiletune.autotune.declare.runtime import describe
from tiletune.kernels.common.chaining import chain_options
from tiletune.kernels.common.launching import multiprocessors, triton_is_tested
from tiletune.kernels.gemm.device.portable import grouped_kernel
from tiletune.kernels.gemm.device.prefetch import LINE_BYTES, Prefetch
from tiletune.kernels.gemm.launch import scaling, variants
from tiletune.kernels.gemm.launch.descriptors import Blocks, describable, has_tma
from tiletune.kernels.gemm.launch.plan import Descriptor, Plan
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.schedules import Knobs

_MOST_PREFETCHED_BYTES = 2_400_000  # what memory delivers in one wait; more delays the loads themselves
# An H100 gives a grid's first programs to the multiprocessors left over from its clusters, and runs of the
# rest to those clusters. Where there is room, tiles keep to the runs, whose programs share their reads.
_IDLE_PROGRAMS = 8


def supports(problem: Problem, knobs: Knobs) -> bool:
    """`tiled` takes anything. `persistent` may not fit in shared memory without the TMA that it counts on."""
    return knobs.schedule == "tiled" or not knobs.tma or all(describable(problem))


def plan(problem: Problem, knobs: Knobs) -> Plan:
    knobs = scaling.fitted(knobs, problem) if problem.is_quantised else knobs
    variant, counts = variants.variant_of(problem, knobs), variants.count_tiles(problem, knobs)
    a_fits, b_fits = describable(problem) if knobs.tma else (False, False)
    if knobs.swap and problem.gate is not None and not variant.in_pairs:
        b_fits = False  # Triton would join the two halves in registers, and keep fewer stages
    has_room = multiprocessors(problem.a.device) - counts.programs >= _IDLE_PROGRAMS
    idle = _IDLE_PROGRAMS if problem.offs is not None and knobs.schedule == "tiled" and has_room else 0
    programs = counts.programs + idle
    arguments = {
        **variants.problem_arguments(problem),
        **variants.operand_arguments(problem),
        **scaling.scale_arguments(problem),
        **variants.scratch_arguments(knobs, programs, min(counts.tiles, programs) if variant.pieces else 0),
        "a_tma": Descriptor("a", Blocks(knobs.block_m, knobs.block_k, variant.a_unit)) if a_fits else None,
        "b_tma": Descriptor("b", Blocks(knobs.block_k, knobs.block_n, variant.b_unit, gate=problem.gate))
        if b_fits
        else None,
        "row_tiles": counts.row_tiles,
        "band": knobs.band,
        "split_k": knobs.split_k,
        "idle": idle,
        "prefetched_k": _prefetched_k(problem),
        "V": variants.at_compile_time(variant),
    }
    arguments["PREFETCH"] = variants.at_compile_time(_prefetch(problem, arguments))
    options = {"num_warps": knobs.num_warps, "num_stages": knobs.num_stages}
    return Plan(grouped_kernel, (programs, 1, 1), arguments, options | chain_options(problem.chained))


def _prefetched_k(problem: Problem) -> int:
    """How far along K the operands are fetched during the wait for the offsets."""
    if problem.is_quantised:
        return 0
    device, size = describe(problem.a.device), problem.a.itemsize
    dense = all(t.is_contiguous() or t.mT.is_contiguous() for t in (problem.a, problem.b))
    # With fewer rows than groups, most of B goes unused. Short rows would ask for one line repeatedly.
    pays = problem.m >= problem.groups and problem.k * size >= LINE_BYTES.value
    plain = problem.offs is not None and problem.rows is None and problem.gate is None
    if not (plain and pays and dense and has_tma(device)) or device.simulated:
        return 0
    lines = _MOST_PREFETCHED_BYTES // LINE_BYTES.value // (problem.m + problem.groups * problem.n)
    return min(problem.k, lines * LINE_BYTES.value // size)


def _prefetch(problem: Problem, arguments: Mapping[str, Any]) -> Prefetch:
    if not arguments["prefetched_k"]:
        return Prefetch()
    names = _descriptors_in_ptx(problem, arguments) if triton_is_tested() else {}
    return Prefetch(True, names.get("a_tma", ""), names.get("b_tma", ""))


def _descriptors_in_ptx(problem: Problem, arguments: Mapping[str, Any]) -> dict[str, str]:
    """PTX numbers the parameters. A constant is none, and a descriptor brings its sizes and strides."""
    names, number = {}, 0
    for name in grouped_kernel.arg_names:
        value = arguments.get(name)
        if isinstance(value, Descriptor):
            names[name] = f"{grouped_kernel.__name__}_param_{number}"
            number += 2 * len(value.read(problem).shape)
        number += value is not None and not isinstance(value, tuple)
    return names
