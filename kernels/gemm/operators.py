"""The GEMMs as torch operators, for torch.compile and torch.export.

Each writes into `out`, which the traced code allocates. alpha and beta come as a tensor or else a number.
"""

from collections.abc import Sequence

from torch import Tensor

from tiletune.kernels.common.operators import decode_config, kernel_operator
from tiletune.kernels.gemm.launch import cache
from tiletune.kernels.gemm.problem import Problem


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
) -> None:
    """Grouped where there is `offs`. An operator's arguments may not alias, hence `source_is_out`."""
    factors = alpha if alpha_tensor is None else alpha_tensor, beta if beta_tensor is None else beta_tensor
    problem = Problem(
        a, b, offs, bias, out if source_is_out else source, *factors, activation, out.dtype, out
    )
    cache.run(problem, offs is not None, decode_config(config))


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
