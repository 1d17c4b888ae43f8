"""The public GEMMs. Each gives activation(alpha·a@b + beta·source + bias), summed in f32 and rounded once."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tiletune.kernels.common.operators import encode_config, fronts, needs_operator
from tiletune.kernels.epilogue.arguments import Factor
from tiletune.kernels.gemm import operators
from tiletune.kernels.gemm.arguments import check_problem, split_list
from tiletune.kernels.gemm.launch import cache
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.tunable import GEMM, GROUPED_GEMM, GROUPED_GEMM_LIST

GivenKnobs = Mapping[str, Any] | None
Tensors = Sequence[Tensor]


@fronts(GROUPED_GEMM)
def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    *,
    bias: Tensor | None = None,
    source: Tensor | None = None,
    alpha: Factor = 1.0,
    beta: Factor = 0.0,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    config: GivenKnobs = None,
) -> Tensor:
    """Multiplies rows offs[g-1] to offs[g] of `a` [M,K] by `b[g]` [K,N], for every group in one launch.

    `offs` is int32 [G], on the device. Rows past the last offset come back as zeros. `bias` is [G,N].
    """
    problem = Problem(a, b, offs, bias, source, alpha, beta, activation, out_dtype, out)
    run = _run_operator if needs_operator(a, b, offs, bias, source, alpha, beta, out) else cache.run
    return run(problem, True, config)


@fronts(GEMM)
def gemm(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    source: Tensor | None = None,
    alpha: Factor = 1.0,
    beta: Factor = 0.0,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    config: GivenKnobs = None,
) -> Tensor:
    """Multiplies `a` [M,K] by `b` [K,N]. `bias` is [N]."""
    problem = Problem(a, b, None, bias, source, alpha, beta, activation, out_dtype, out)
    run = _run_operator if needs_operator(a, b, bias, source, alpha, beta, out) else cache.run
    return run(problem, False, config)


@fronts(GROUPED_GEMM_LIST)
def grouped_gemm_list(
    a_list: Tensors,
    b_list: Tensors,
    *,
    bias: Tensors | None = None,
    source: Tensors | None = None,
    alpha: Factor | Sequence[Factor] = 1.0,
    beta: Factor | Sequence[Factor] = 0.0,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensors | None = None,
    config: GivenKnobs = None,
) -> list[Tensor]:
    """Multiplies each `a_list[i]` by `b_list[i]`, each of its own M, N and K, in one launch."""
    options = {"bias": bias, "source": source, "activation": activation, "out_dtype": out_dtype, "out": out}
    is_list = isinstance(a_list, list | tuple)
    if is_list and a_list and not needs_operator(a_list, b_list, bias, source, alpha, beta, out):
        return cache.run_list(a_list, b_list, config, alpha=alpha, beta=beta, **options)
    problems = split_list(a_list, b_list, alpha=alpha, beta=beta, **options)
    outs = [problem.output() for problem in problems]
    if problems:
        in_place = source is not None and all(problem.source is problem.out for problem in problems)
        sources = [] if in_place else list(source or [])
        rest = _plain_arguments(problems[0], config)
        operators.grouped_gemm_list(
            outs, list(a_list), list(b_list), list(bias or []), sources, in_place, *rest
        )
    return outs


def _plain_arguments(problem: Problem, config: GivenKnobs) -> tuple[Any, ...]:
    tensors = [f if isinstance(f, Tensor) else None for f in (problem.alpha, problem.beta)]
    numbers = [0.0 if isinstance(f, Tensor) else float(f) for f in (problem.alpha, problem.beta)]
    return *tensors, *numbers, problem.activation, encode_config(config)


def _run_operator(problem: Problem, grouped: bool, config: GivenKnobs) -> Tensor:
    check_problem(problem, grouped)
    out, in_place = problem.output(), problem.source is not None and problem.source is problem.out
    source = None if in_place else problem.source
    operators.gemm(
        out,
        problem.a,
        problem.b,
        problem.offs,
        problem.bias,
        source,
        in_place,
        *_plain_arguments(problem, config),
    )
    return out
