"""The GEMMs as torch operators that write into `out`, for torch.compile and torch.export.

The traced code allocates `out`. alpha and beta come as a tensor or else a number.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from tiletune.kernels.common.operators import decode_config, encode_config, kernel_operator
from tiletune.kernels.formats.arguments import joined
from tiletune.kernels.gemm.launch import cache
from tiletune.kernels.gemm.problem import Problem


def plain_arguments(problem: Problem, config: Mapping[str, Any] | None) -> tuple[Any, ...]:
    """An operator's six from `alpha_tensor` on."""
    tensors = [f if isinstance(f, Tensor) else None for f in (problem.alpha, problem.beta)]
    numbers = [0.0 if isinstance(f, Tensor) else float(f) for f in (problem.alpha, problem.beta)]
    return *tensors, *numbers, problem.activation, encode_config(config)


@kernel_operator("tiletune::gemm", "out")
def gemm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    bias: Tensor | None,
    source: Tensor | None,
    source_is_out: bool,
    alpha_tensor: Tensor | None,
    beta_tensor: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | None,
    config: str | None,
    a_scales: Tensor | None = None,
    a_form: str | None = None,
    b_scales: Tensor | None = None,
    b_form: str | None = None,
) -> None:
    """An operator's arguments may not alias, hence `source_is_out`."""
    a, b = joined(a, a_scales, a_form), joined(b, b_scales, b_form)
    factors = alpha if alpha_tensor is None else alpha_tensor, beta if beta_tensor is None else beta_tensor
    problem = Problem(
        a, b, offs, bias, out if source_is_out else source, *factors, activation, out.dtype, out
    )
    cache.run(problem, problem.is_grouped, decode_config(config))


@kernel_operator("tiletune::grouped_gemm_list", "out")
def grouped_gemm_list(
    out: Sequence[Tensor],
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    bias: Sequence[Tensor],
    source: Sequence[Tensor],
    source_is_out: bool,
    alpha_tensor: Tensor | None,
    beta_tensor: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | None,
    config: str | None,
) -> None:
    """An empty `bias` or `source` is none."""
    cache.run_list(
        a,
        b,
        decode_config(config),
        bias=bias or None,
        source=out if source_is_out else source or None,
        alpha=alpha if alpha_tensor is None else alpha_tensor,
        beta=beta if beta_tensor is None else beta_tensor,
        activation=activation,
        out=out,
    )
