"""The expert layer as an operator that has a backward pass.

It keeps `x`, the first GEMM's output and the sort's indices. The backward pass gathers rows of `x` and of the
result's gradient inside its GEMMs, and frees the larger intermediates before the last gradient is allocated.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiletune.kernels.common.operators import kernel_operator
from tiletune.kernels.common.training import forbid_second_derivative, readable
from tiletune.kernels.experts import cache
from tiletune.kernels.experts.backward_steps import outer_sums, through_gate
from tiletune.kernels.experts.combine import combine_operator
from tiletune.kernels.experts.layer import PARAMETERS, Layer, from_operator
from tiletune.kernels.experts.sort import Routing
from tiletune.kernels.formats.arguments import beside_values, joined
from tiletune.kernels.formats.operand import is_transposed, stored
from tiletune.kernels.gemm.autograd import multiply
from tiletune.kernels.gemm.problem import Problem


class _Wanted(NamedTuple):
    x: bool
    gate_up: bool
    down: bool
    weights: bool
    gate_up_bias: bool
    down_bias: bool

    @property
    def before(self) -> bool:
        """The gradient of the first GEMM's output."""
        return self.x or self.gate_up or self.gate_up_bias


def _results(*arguments: Any) -> tuple[Tensor, ...]:
    x, gate_up, down, ids, *_ = from_operator(*arguments)[0]
    sizes = down.shape[0], ids.shape, ids.numel(), ids.numel()
    indices = (ids.new_empty(size, dtype=torch.int32) for size in sizes)
    return x.new_empty(x.shape), x.new_empty((ids.numel(), gate_up.shape[1])), *indices


@kernel_operator(
    "tiletune::differentiable_experts",
    result=_results,
    schema=f"({PARAMETERS}) -> ({', '.join(['Tensor'] * 6)})",
)
def differentiable_experts(*arguments: Any) -> tuple[Tensor, ...]:
    """The result, the first GEMM's output, and the routing."""
    out, before, routing = cache.run_saving(*from_operator(*arguments))
    return out, before, *routing


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    layer, (_, before, *routing) = from_operator(*inputs)[0], output
    needs = dict(zip(Layer._fields, ctx.needs_input_grad, strict=False))
    wanted = ctx.wanted = _Wanted(*(needs.get(name, False) for name in _Wanted._fields))
    ctx.mark_non_differentiable(before)
    ctx.set_materialize_grads(False)
    ctx.gate = layer.activation or "none", layer.interleaved, layer.alpha, layer.limit
    ctx.transposed = is_transposed(layer.gate_up), is_transposed(layer.down)
    ctx.bias_dtypes = [None if bias is None else bias.dtype for bias in (layer.gate_up_bias, layer.down_bias)]
    adds_bias = wanted.weights and layer.down_bias is not None
    scales, ctx.forms = zip(beside_values(layer.gate_up), beside_values(layer.down), strict=True)
    ctx.save_for_backward(
        layer.x if wanted.gate_up else None,
        stored(layer.gate_up) if wanted.x else None,
        stored(layer.down),
        *scales,
        layer.weights,
        *((layer.ids, layer.down_bias) if adds_bias else (None, None)),
        before,
        *routing,
    )


def _backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return (None,) * len(ctx.needs_input_grad)
    forbid_second_derivative("experts")
    x, gate_up, down, up_scales, down_scales, weights, ids, down_bias, before, *indices = ctx.saved_tensors
    gate_up = joined(gate_up, up_scales, ctx.forms[0])
    ctx.maybe_clear_saved_tensors()  # unless the graph is retained
    wanted, routing, gradient, found = ctx.wanted, Routing(*indices), readable(gradient).contiguous(), {}
    offs, positions, slots, tokens = routing
    of_before, weighted, of_weights = through_gate(
        gradient,
        down,
        down_scales,
        ctx.forms[1],
        before,
        weights,
        offs,
        slots,
        tokens,
        *ctx.gate,
        wanted.before,
        wanted.down,
        wanted.weights,
    )
    del before
    if wanted.weights:
        found["weights"] = (
            of_weights if ids is None else of_weights + _by_bias(gradient, down_bias, ids, positions)
        )
    if wanted.x:
        found["x"] = combine_operator(
            multiply(Problem(of_before, gate_up, offs)), positions, None, gradient.dtype
        )
    if wanted.gate_up_bias:
        ones = of_before.new_ones(1, of_before.shape[0])
        found["gate_up_bias"] = multiply(Problem(ones, of_before, offs, out_dtype=ctx.bias_dtypes[0]))[:, 0]
    if wanted.down_bias:
        in_order = weights.flatten()[slots, None].to(gradient.dtype)
        found["down_bias"] = outer_sums(in_order, gradient, offs, None, tokens)[:, 0]
    if wanted.gate_up:
        found["gate_up"] = _of_matrices((of_before, None), (x, tokens), offs, ctx.transposed[0])
    del of_before
    if wanted.down:
        found["down"] = _of_matrices((gradient, tokens), (weighted, None), offs, ctx.transposed[1])
    return (*map(found.get, Layer._fields), *[None] * len(ctx.needs_input_grad))[: len(ctx.needs_input_grad)]


def _by_bias(gradient: Tensor, down_bias: Tensor, ids: Tensor, positions: Tensor) -> Tensor:
    """What the second bias adds to each routing weight's gradient."""
    products = multiply(Problem(gradient, down_bias.to(gradient.dtype).mT, out_dtype=torch.float32))
    return torch.where(positions >= 0, products.gather(1, ids.long().clamp(0, down_bias.shape[0] - 1)), 0.0)


def _of_matrices(
    outputs: tuple[Tensor, Tensor | None],
    inputs: tuple[Tensor, Tensor | None],
    offs: Tensor,
    transposed: bool,
) -> Tensor:
    """The gradient of weights [E, outputs, inputs]. A side is its rows, and their index if gathered."""
    (left, left_index), (right, right_index) = (inputs, outputs) if transposed else (outputs, inputs)
    sums = outer_sums(left, right, offs, left_index, right_index)
    return sums.mT if transposed else sums


differentiable_experts.register_autograd(_backward, setup_context=_save)


def _save_combined(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, positions, weights, _ = inputs
    ctx.count = rows.shape[0]
    ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, positions, weights)


def _backward_combined(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """For a layer that runs a model's own code on the sorted rows. Position -1 is a spare last row."""
    (rows, positions, weights), of_rows, of_weights = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        shares = gradient[:, None] * (1.0 if weights is None else weights[..., None])
        of_rows = shares.new_zeros(ctx.count + 1, shares.shape[2]).index_put((positions,), shares)[:-1]
    if rows is not None:
        products = (rows[positions] * gradient[:, None]).sum(2, dtype=torch.float32)
        of_weights = torch.where(positions >= 0, products, 0.0)
    return of_rows, None, of_weights, None


combine_operator.register_autograd(_backward_combined, setup_context=_save_combined)
