"""Plans for a list of GEMMs. Their addresses go to the device as one table, so a plan serves one call."""

from collections.abc import Mapping

import torch
import triton

from tiletune.kernels.gemm.device.listed import Entry, listed_kernel
from tiletune.kernels.gemm.launch import variants
from tiletune.kernels.gemm.launch.plan import Plan, Pointer
from tiletune.kernels.gemm.launch.upload import upload
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.schedules import Knobs


def plan(problems: Mapping[int, Problem], knobs: Knobs) -> Plan:
    """`problems` go by their places in the caller's list. Launch the plan with any of them."""
    first = next(iter(problems.values()))
    variant = variants.make_variant(list(problems.values()), knobs, len(problems))
    table: list[int] = []
    tiles = 0
    # The longest sums start first, so that the short ones fill the last wave.
    for place, problem in sorted(problems.items(), key=lambda item: -item[1].k):
        m, n = problem.m, problem.n
        end = tiles + triton.cdiv(m, knobs.block_m) * triton.cdiv(n, knobs.block_n)
        table += Entry(tiles, end, place, m, n, problem.k)
        for matrix in (problem.a, problem.b, problem.out, problem.read_source, problem.bias):
            table += _words(matrix)
        tiles = end
    programs = tiles * knobs.split_k
    arguments = {
        **variants.factor_arguments(first),
        **variants.scratch_arguments(knobs, programs, tiles if variant.pieces else 0),
        "table": upload(table, torch.int64, first.a.device),
        "like_a": Pointer("a"),
        "like_out": Pointer("out"),
        "like_source": Pointer("source" if variant.has_source else "out"),
        "like_bias": Pointer("bias" if variant.has_bias else "out"),
        "problems": len(problems),
        "band": knobs.band,
        "split_k": knobs.split_k,
        "V": variants.at_compile_time(variant),
    }
    options = {"num_warps": knobs.num_warps, "num_stages": knobs.num_stages}
    return Plan(listed_kernel, (programs, 1, 1), arguments, options)


def _words(tensor: torch.Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return 0, 0, 0
    return tensor.data_ptr(), *(tensor.stride() if tensor.ndim == 2 else (0, tensor.stride(0)))
