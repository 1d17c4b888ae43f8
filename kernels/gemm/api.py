"""The public GEMMs. Each gives activation(alpha·a@b + beta·source + bias), summed in f32 and rounded once."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tiletune.kernels.common.operators import encode_config, fronts, needs_operator
from tiletune.kernels.epilogue.arguments import Factor
from tiletune.kernels.gemm import eager, operators
from tiletune.kernels.gemm.arguments import Call, check_call, split_list
from tiletune.kernels.gemm.tunable import GEMM, GROUPED_GEMM, GROUPED_GEMM_LIST

Knobs = Mapping[str, Any] | None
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
    config: Knobs = None,
) -> Tensor:
    """Multiplies rows offs[g-1] to offs[g] of `a` [M,K] by `b[g]` [K,N], for every group in one launch.

    `offs` is int32 [G], on the device. Rows past the last offset come back as zeros. `bias` is [G,N].
    """
    call = Call(a, b, offs, bias, source, alpha, beta, activation, out_dtype, out)
    run = _run_operator if needs_operator(a, b, offs, bias, source, alpha, beta, out) else eager.run
    return run(call, True, config)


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
    config: Knobs = None,
) -> Tensor:
    """Multiplies `a` [M,K] by `b` [K,N]. `bias` is [N]."""
    call = Call(a, b, None, bias, source, alpha, beta, activation, out_dtype, out)
    run = _run_operator if needs_operator(a, b, bias, source, alpha, beta, out) else eager.run
    return run(call, False, config)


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
    config: Knobs = None,
) -> list[Tensor]:
    """Multiplies each `a_list[i]` by `b_list[i]`, each of its own M, N and K, in one launch."""
    options = {"bias": bias, "source": source, "activation": activation, "out_dtype": out_dtype, "out": out}
    is_list = isinstance(a_list, list | tuple)
    if is_list and a_list and not needs_operator(a_list, b_list, bias, source, alpha, beta, out):
        return eager.run_list(a_list, b_list, config, alpha=alpha, beta=beta, **options)
    calls = split_list(a_list, b_list, alpha=alpha, beta=beta, **options)
    outs = [_output(call) for call in calls]
    if calls:
        in_place = source is not None and all(call.source is call.out for call in calls)
        sources = [] if in_place else list(source or [])
        rest = _plain_arguments(calls[0], config)
        operators.grouped_gemm_list(
            outs, list(a_list), list(b_list), list(bias or []), sources, in_place, *rest
        )
    return outs


def _output(call: Call) -> Tensor:
    if call.out is not None:
        return call.out
    return call.a.new_empty((call.a.shape[0], call.b.shape[-1]), dtype=call.result_dtype)


def _plain_arguments(call: Call, config: Knobs) -> tuple[Any, ...]:
    tensors = [f if isinstance(f, Tensor) else None for f in (call.alpha, call.beta)]
    numbers = [0.0 if isinstance(f, Tensor) else float(f) for f in (call.alpha, call.beta)]
    return *tensors, *numbers, call.activation, encode_config(config)


def _run_operator(call: Call, grouped: bool, config: Knobs) -> Tensor:
    check_call(call, grouped)
    out, in_place = _output(call), call.source is not None and call.source is call.out
    source = None if in_place else call.source
    operators.gemm(
        out, call.a, call.b, call.offs, call.bias, source, in_place, *_plain_arguments(call, config)
    )
    return out
