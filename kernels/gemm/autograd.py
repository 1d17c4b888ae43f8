"""A GEMM that autograd and tracers can see: the choice of operator, and the one that has a backward pass."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tiletune.kernels.common.operators import decode_config, kernel_operator, needs_operator
from tiletune.kernels.common.training import forbid_second_derivative, readable, wants_gradient
from tiletune.kernels.epilogue.gradient import activation_gradient
from tiletune.kernels.epilogue.tunable import linear_combination
from tiletune.kernels.formats.arguments import beside_values, joined
from tiletune.kernels.formats.operand import is_transposed, stored
from tiletune.kernels.gemm import operators
from tiletune.kernels.gemm.gradients import Gradients
from tiletune.kernels.gemm.launch import cache
from tiletune.kernels.gemm.problem import Problem

# The others need the sums before the activation. ReLU's result says as much.
_FUSED = (None, "none", "relu")


def multiply(problem: Problem, config: Mapping[str, Any] | None = None) -> Tensor:
    """A checked problem in any form, by the quickest way that its tensors allow. Autocast is not applied."""
    if problem.cuts_n:
        result = multiply(problem.transposed(), config)
        return result.mT if problem.out is None else problem.out
    a, b, offs, bias, source, alpha, beta = problem[:7]
    is_followed = wants_gradient(a, b, bias, source, alpha, beta)
    if not (is_followed or needs_operator(a, b, offs, bias, source, alpha, beta, problem.out)):
        return cache.run(problem, problem.is_grouped, config)
    operands = stored(a), stored(b), offs, bias
    rest = *operators.plain_arguments(problem, config), *beside_values(a), *beside_values(b)
    if is_followed:
        return differentiable_gemm(*operands, source, *rest, problem.result_dtype)[0]
    out, in_place = problem.output(), source is not None and source is problem.out
    operators.gemm(out, *operands, None if in_place else source, in_place, *rest)
    return out


def _results(a: Tensor, b: Tensor, offs: Tensor | None, *others: Any) -> tuple[Tensor, Tensor]:
    *_, activation, _, _, _, b_scales, b_form, out_dtype = others
    out = Problem(a, joined(b, b_scales, b_form), offs, out_dtype=out_dtype).output()
    return out, a.new_empty(0 if activation in _FUSED else out.shape, dtype=torch.float32)


@kernel_operator("tiletune::differentiable_gemm", result=_results)
def differentiable_gemm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    bias: Tensor | None,
    source: Tensor | None,
    alpha_tensor: Tensor | None,
    beta_tensor: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | None,
    config: str | None,
    a_scales: Tensor | None,
    a_form: str | None,
    b_scales: Tensor | None,
    b_form: str | None,
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The result, and where the backward pass needs them the f32 sums before the activation."""
    factors = alpha if alpha_tensor is None else alpha_tensor, beta if beta_tensor is None else beta_tensor
    operands = joined(a, a_scales, a_form), joined(b, b_scales, b_form)
    problem = Problem(*operands, offs, bias, source, *factors, activation, out_dtype)
    knobs = decode_config(config)
    if activation in _FUSED:
        return cache.run(problem, problem.is_grouped, knobs), a.new_empty(0, dtype=torch.float32)
    sums = cache.run(problem._replace(activation=None, out_dtype=torch.float32), problem.is_grouped, knobs)
    return linear_combination(sums, activation=activation, out_dtype=out_dtype), sums


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """Only what the gradients that are asked for will read."""
    a, b, offs, bias, source, alpha_tensor, beta_tensor, alpha, beta, activation, *others = inputs
    _, a_scales, a_form, b_scales, b_form, _ = others
    for_a, for_b, _, _, _, for_alpha, for_beta, *_ = ctx.needs_input_grad
    result, sums = output
    ctx.mark_non_differentiable(sums)
    ctx.set_materialize_grads(False)
    ctx.numbers, ctx.activation = (alpha, beta), None if activation == "none" else activation
    ctx.dtypes, ctx.forms = (a.dtype, None if bias is None else bias.dtype), (a_form, b_form)
    ctx.transposed = is_transposed(a), is_transposed(b)  # a gradient laid out otherwise would be copied
    ctx.save_for_backward(
        a if for_b or for_alpha else None,
        b if for_a or for_alpha else None,
        a_scales,
        b_scales,
        offs,
        source if for_beta else None,
        alpha_tensor,
        beta_tensor,
        result if activation == "relu" else None if activation in _FUSED else sums,
    )


def _backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return (None,) * len(ctx.needs_input_grad)
    a, b, a_scales, b_scales, offs, source, *tensors, activated = ctx.saved_tensors
    a, b = joined(a, a_scales, ctx.forms[0]), joined(b, b_scales, ctx.forms[1])
    gradient = readable(gradient)
    alpha, beta = (number if t is None else t for t, number in zip(tensors, ctx.numbers, strict=True))
    if ctx.activation is not None:
        forbid_second_derivative("a GEMM with an activation")
        gradient = activation_gradient(gradient, activated, ctx.activation)
    problem, (dtype, bias_dtype) = Problem(a, b, offs, None, source, alpha, beta), ctx.dtypes
    gradients = Gradients(problem, gradient.contiguous(), dtype, multiply)
    for_a, for_b, _, for_bias, for_source, for_alpha, for_beta, *others = ctx.needs_input_grad
    return (
        gradients.of_a(ctx.transposed[0]) if for_a else None,
        gradients.of_b(ctx.transposed[1]) if for_b else None,
        None,
        gradients.of_bias(bias_dtype) if for_bias else None,
        gradients.of_source() if for_source else None,
        gradients.of_alpha() if for_alpha else None,
        gradients.of_beta() if for_beta else None,
        *(None for _ in others),
    )


differentiable_gemm.register_autograd(_backward, setup_context=_save)
