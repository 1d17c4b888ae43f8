"""The steps of the layer's backward pass that gather, as operators. The other steps are plain GEMMs."""

from typing import Any

import torch
import triton
from torch import Tensor

from tiletune.kernels.common.launching import FP_FUSION, on_device
from tiletune.kernels.common.operators import kernel_operator
from tiletune.kernels.experts.backward_gate import ROWS, gate_gradient_kernel
from tiletune.kernels.formats.arguments import joined
from tiletune.kernels.gemm.launch import cache
from tiletune.kernels.gemm.problem import Problem


def _results(
    gradient: Tensor, down: Tensor, scales: Tensor | None, form: str | None, *others: Any
) -> tuple[Tensor, ...]:
    before, weights, *_, for_before, for_down, for_weights = others
    return (
        before.new_empty(before.shape if for_before else 0),
        before.new_empty((before.shape[0], joined(down, scales, form).shape[2]) if for_down else 0),
        weights.new_empty(weights.shape if for_weights else 0, dtype=torch.float32),
    )


@kernel_operator("tiletune::experts_through_gate", result=_results)
def through_gate(
    gradient: Tensor,
    down: Tensor,
    down_scales: Tensor | None,
    down_form: str | None,
    before: Tensor,
    weights: Tensor,
    offs: Tensor,
    slots: Tensor,
    tokens: Tensor,
    activation: str,
    interleaved: bool,
    alpha: float,
    limit: float,
    for_before: bool,
    for_down: bool,
    for_weights: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `before`, the rows that make `down`'s, and the routing weights'. Each if it is wanted.

    A weight's gradient is the product of the result's gradient with its expert's output. That equals the
    product of their images on the other side of `down`, so the outputs need not be kept.
    """
    wanted = for_before, for_down, for_weights
    results = _results(gradient, down, down_scales, down_form, before, weights, *wanted)
    (of_before, weighted, of_weights), down = results, joined(down, down_scales, down_form)
    of_inner = (
        cache.run(Problem(gradient, down, offs, rows=tokens), True, None)
        if for_before or for_weights
        else None
    )
    (count, columns), (experts, _, width) = before.shape, down.shape
    if count:
        with on_device(before.device):
            gate_gradient_kernel[(triton.cdiv(count, ROWS.value),)](
                before.contiguous(),
                of_inner,
                weights.contiguous(),
                slots,
                offs,
                *(result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True)),
                count,
                experts,
                width,
                columns != width,
                activation,
                interleaved,
                alpha,
                limit,
                **FP_FUSION,
            )
    return of_before, weighted, of_weights


def _stack(left: Tensor, right: Tensor, offs: Tensor, *_: Any) -> Tensor:
    return left.new_empty((offs.shape[0], left.shape[1], right.shape[1]))


@kernel_operator("tiletune::experts_outer_sums", result=_stack)
def outer_sums(
    left: Tensor, right: Tensor, offs: Tensor, left_index: Tensor | None, right_index: Tensor | None
) -> Tensor:
    """For each expert, leftᵀ @ right over its sorted rows. An index gathers that operand's rows."""
    return cache.run(Problem(left.mT, right, offs, a_index=left_index, b_index=right_index), True, None)
