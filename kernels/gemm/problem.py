"""What a GEMM call asks for, as one value."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiletune.kernels.epilogue.arguments import Factor, output_dtype
from tiletune.kernels.formats.fields import Format
from tiletune.kernels.formats.operand import Quantised, format_of, stored


class Gate(NamedTuple):
    """activation(gate) · up. The gates are the first half of the columns, or the even ones."""

    activation: str
    interleaved: bool
    alpha: float
    limit: float


class Problem(NamedTuple):
    """One grouped GEMM or, with no `offs`, a dense one. `tf32=None` follows torch's setting.

    Only the expert layer asks for the rest. Row r of A is `a[rows[r]]`. A `gate` halves N, and leaves the
    epilogue only its bias. A `chained` launch starts while the one before is ending. Those two need tiles.
    `out_scales` makes `out` FP8, where `scaled.can_quantize`.
    """

    a: Any  # a tensor, or FP8
    b: Any  # a tensor, FP8 or MXFP4
    offs: Tensor | None = None
    bias: Tensor | None = None
    source: Tensor | None = None
    alpha: Factor = 1.0
    beta: Factor = 0.0
    activation: str | None = None
    out_dtype: torch.dtype | None = None
    out: Tensor | None = None
    tf32: bool | None = None
    rows: Tensor | None = None
    a_index: Tensor | None = None  # where `offs` cuts K: place i along K is `a[:, a_index[i]]`
    b_index: Tensor | None = None
    gate: Gate | None = None
    chained: bool = False
    out_scales: Tensor | None = None

    @property
    def m(self) -> int:
        return self.a.shape[-2] if self.rows is None else self.rows.shape[0]

    @property
    def n(self) -> int:
        return self.b.shape[-1] // self.per_output

    @property
    def per_output(self) -> int:
        """Columns of B for each of the output."""
        return 1 if self.gate is None else 2

    @property
    def k(self) -> int:
        return self.a.shape[-1] if self.a_index is None else self.a_index.shape[0]

    @property
    def groups(self) -> int:
        return self.weights.shape[0] if self.offs is None else self.offs.shape[0]

    @property
    def weights(self) -> Any:
        """B, as [1,K,N] for a dense GEMM."""
        return self.b[None] if self.offs is None and self.b.ndim == 2 else self.b

    @property
    def is_quantised(self) -> bool:
        """A is only where B is."""
        return isinstance(self.b, Quantised)

    @property
    def b_format(self) -> Format:
        """With its blocks over [N,K], as weights are stored."""
        return format_of(self.b).transposed()

    @property
    def dtype(self) -> torch.dtype:
        """A's, and bf16 for FP8."""
        return torch.bfloat16 if isinstance(self.a, Quantised) else self.a.dtype

    @property
    def is_grouped(self) -> bool:
        return self.offs is not None or self.a.ndim == 3

    @property
    def is_stacked(self) -> bool:
        """Whether the result is [G,M,N]: `offs` cuts K, or both operands are stacks."""
        return self.is_grouped and self.a.ndim == self.b.ndim

    @property
    def cuts_n(self) -> bool:
        """No kernel does. They run the `transposed` problem, which cuts M."""
        return self.a.ndim > self.b.ndim

    def transposed(self) -> "Problem":
        source = None if self.source is None else self.source.mT
        out = source if self.out is self.source else None if self.out is None else self.out.mT
        return self._replace(a=self.b.mT, b=self.a.mT, source=source, out=out)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (self.groups, self.m, self.n) if self.is_stacked else (self.m, self.n)

    @property
    def result_dtype(self) -> torch.dtype:
        if self.out_scales is not None:
            return torch.float8_e4m3fn
        return output_dtype(self.out_dtype, self.out, self.dtype)

    @property
    def uses_tf32(self) -> bool:
        if self.a.dtype != torch.float32:
            return False
        return torch.backends.cuda.matmul.fp32_precision == "tf32" if self.tf32 is None else self.tf32

    @property
    def read_source(self) -> Tensor | None:
        return self.source if isinstance(self.beta, Tensor) or self.beta != 0 else None

    def output(self) -> Tensor:
        """`out`, or else a new tensor."""
        if self.out is not None:
            return self.out
        return stored(self.a).new_empty(self.result_shape, dtype=self.result_dtype)
