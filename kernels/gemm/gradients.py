"""The gradients of a GEMM's inputs. Those of A and B are GEMMs again, in the forms that their ranks make."""

from collections.abc import Callable

import torch
from torch import Tensor

from tiletune.kernels.gemm.problem import Problem

Multiply = Callable[[Problem], Tensor]


class Gradients:
    """`gradient` is that of the sums before the activation. `problem` need hold only what is then used."""

    def __init__(self, problem: Problem, gradient: Tensor, dtype: torch.dtype, multiply: Multiply) -> None:
        self._problem, self._gradient, self._multiply = problem, gradient, multiply
        self._operand_dtype = dtype
        self._cuts_m = problem.offs is not None and gradient.ndim == 2
        self._narrowed: Tensor | None = None

    def of_a(self, transposed: bool) -> Tensor:
        """Quantised weights must stay on the right, whatever the layout of A."""
        problem = self._problem
        return self._product(self._as_operand(), problem.b.mT, transposed and not problem.is_quantised)

    def of_b(self, transposed: bool) -> Tensor:
        return self._product(self._problem.a.mT, self._as_operand(), transposed)

    def of_bias(self, dtype: torch.dtype) -> Tensor:
        return self._sum_rows(self._gradient, dtype)

    def of_source(self) -> Tensor:
        gradient, beta, offs = self._gradient, self._problem.beta, self._problem.offs
        if isinstance(beta, Tensor):
            beta = beta.float().reshape(-1, *[1] * (gradient.ndim - 1))
        if offs is None or not self._cuts_m:
            return gradient * beta
        rows = torch.arange(gradient.shape[0], dtype=offs.dtype, device=offs.device)
        if isinstance(beta, Tensor) and beta.shape[0] > 1:
            beta = beta[torch.searchsorted(offs[:-1].contiguous(), rows, right=True)]
        return torch.where((rows < offs[-1])[:, None], gradient * beta, 0.0)

    def of_alpha(self) -> Tensor:
        """The product was not kept, so it is made again."""
        a, b, offs = self._problem[:3]
        return self._of_factor(
            self._problem.alpha, self._multiply(Problem(a, b, offs, out_dtype=torch.float32))
        )

    def of_beta(self) -> Tensor | None:
        source = self._problem.source
        return None if source is None else self._of_factor(self._problem.beta, source)

    def _as_operand(self) -> Tensor:
        if self._narrowed is None:
            self._narrowed = self._gradient.to(self._operand_dtype)
        return self._narrowed

    def _product(self, left: Tensor, right: Tensor, transposed: bool) -> Tensor:
        left, right = (right.mT, left.mT) if transposed else (left, right)
        product = self._multiply(Problem(left, right, self._problem.offs, alpha=self._problem.alpha))
        return product.mT if transposed else product

    def _sum_rows(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Those of each group. Where `offs` cuts them, that is a product with ones."""
        if not self._cuts_m:
            return values.sum(-2, dtype=torch.float32).to(dtype)
        ones = values.new_ones(1, values.shape[0])
        return self._multiply(Problem(ones, values, self._problem.offs, out_dtype=dtype))[:, 0]

    def _of_factor(self, factor: float | Tensor, scaled: Tensor) -> Tensor:
        assert isinstance(factor, Tensor)
        sums = self._sum_rows((self._gradient.float() * scaled).sum(-1, keepdim=True), torch.float32)
        return (sums.sum() if factor.numel() == 1 else sums).reshape(factor.shape)
