"""How the sorted layer's rows become FP8: in a launch of their own, or as the first GEMM stores them."""

import torch
from torch import Tensor

from tiletune.kernels.formats.fp8 import FP8
from tiletune.kernels.formats.rows import E4M3, Chain, QuantizeRows
from tiletune.kernels.gemm.schedules import FP8_STEP

_FORM = 1, FP8_STEP


class Quantize:
    """For calls that differ only in their addresses. Each makes `count` rows."""

    def __init__(self, count: int, chain: Chain) -> None:
        self._count, self._chain = count, chain
        self._launch: QuantizeRows | None = None

    def _for(self, rows: Tensor) -> QuantizeRows:
        self._launch = self._launch or QuantizeRows(rows, self._count, FP8_STEP, self._chain)
        return self._launch

    def allocate(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self._for(rows).allocate(rows)

    def __call__(
        self, rows: Tensor, index: Tensor | None = None, into: tuple[Tensor, Tensor] | None = None
    ) -> FP8:
        return FP8.of_parts(*self._for(rows)(rows, index, into), _FORM)


def empty_rows(count: int, width: int, like: Tensor) -> FP8:
    """For a GEMM to fill. The scales of one step lie together, as the next GEMM reads them."""
    scales = like.new_empty(-(-width // FP8_STEP), count, dtype=torch.float32).T
    return FP8.of_parts(like.new_empty(count, width, dtype=E4M3), scales, _FORM)
