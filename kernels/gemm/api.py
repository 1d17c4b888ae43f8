"""The public GEMMs. Each gives activation(alpha·a@b + beta·source + bias), summed in f32 and rounded once."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tiletune.autotune.declare.tunable import Tunable
from tiletune.kernels.common.checks import GradientError
from tiletune.kernels.common.operators import fronts, needs_operator
from tiletune.kernels.common.training import any_autocast, autocast, wants_gradient
from tiletune.kernels.epilogue.arguments import Factor
from tiletune.kernels.formats.arguments import require_frozen
from tiletune.kernels.formats.operand import Operand
from tiletune.kernels.gemm import operators
from tiletune.kernels.gemm.arguments import check_problem, split_list
from tiletune.kernels.gemm.autograd import multiply
from tiletune.kernels.gemm.launch import cache
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.tunable import GEMM, GROUPED_GEMM, GROUPED_GEMM_LIST, call_of

GivenKnobs = Mapping[str, Any] | None
Tensors = Sequence[Tensor]


def _grouped_call(*args: Any, **options: Any) -> tuple[Tunable, list[Any], dict[str, Any]]:
    problem = _prepared(Problem(*args, **options), grouped=True)
    return call_of(problem.transposed() if problem.cuts_n else problem, grouped=True)


def _dense_call(*args: Any, **options: Any) -> tuple[Tunable, list[Any], dict[str, Any]]:
    return call_of(_prepared(Problem(*args, **options), grouped=False), grouped=False)


@fronts(GROUPED_GEMM, _grouped_call)
def grouped_gemm(
    a: Operand,
    b: Operand,
    offs: Tensor | None = None,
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
    """Multiplies every group in one launch. `offs`, int32 [G] on the device, has the end of each.

    [M,K] by [G,K,N] cuts M, [M,K] by [K,N] cuts K, and [G,M,K] by [K,N] cuts N. [G,M,K] by [G,K,N] has no
    `offs`. The second and the last give [G,M,N]. Rows or columns past the last offset come back as zeros.
    `bias` is [G,N], or [G,M] where N is cut.

    In the first form `b` may be FP8 or MXFP4, and `a` FP8 where `b` is.
    """
    problem = Problem(a, b, offs, bias, source, alpha, beta, activation, out_dtype, out)
    is_plain = not (needs_operator(a, b, offs, bias, source, alpha, beta, out) or any_autocast())
    if is_plain and (launcher := cache.known(problem, True, config)):
        return launcher.run(problem)
    return multiply(_prepared(problem, grouped=True), config)


@fronts(GEMM, _dense_call)
def gemm(
    a: Operand,
    b: Operand,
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
    """Multiplies `a` [M,K] by `b` [K,N]. `bias` is [N]. They may be quantised, as in `grouped_gemm`."""
    problem = Problem(a, b, None, bias, source, alpha, beta, activation, out_dtype, out)
    is_plain = not (needs_operator(a, b, bias, source, alpha, beta, out) or any_autocast())
    if is_plain and (launcher := cache.known(problem, False, config)):
        return launcher.run(problem)
    return multiply(_prepared(problem, grouped=False), config)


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
        rest = operators.plain_arguments(problems[0], config)
        operators.grouped_gemm_list(
            outs, list(a_list), list(b_list), list(bias or []), sources, in_place, *rest
        )
    return outs


def _prepared(problem: Problem, grouped: bool) -> Problem:
    """Cast and checked. As in torch, a call with `out` has neither autocast nor gradients."""
    require_frozen(a=problem.a, b=problem.b)
    if problem.out is None:
        problem = problem._replace(**autocast(a=problem.a, b=problem.b))
    elif wants_gradient(*problem):
        raise GradientError(
            "an argument requires a gradient, but a call with out= is forward only: "
            "leave out= out, or make the call under torch.no_grad()"
        )
    with torch.no_grad():
        check_problem(problem, grouped)
    return problem
