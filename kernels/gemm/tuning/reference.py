"""The GEMMs in plain torch, and the bound on their error."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tiletune.autotune.declare.runtime import torch_dtype
from tiletune.autotune.values.mappings import Shape
from tiletune.kernels.epilogue.arguments import Factor
from tiletune.kernels.epilogue.reference import epilogue_reference
from tiletune.kernels.formats.operand import Operand, Quantised, widened

Tensor = torch.Tensor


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
    tf32: bool | None = None,
) -> Tensor:
    a, dtype = _plain(a)
    wide = torch.promote_types(a.dtype, torch.float32)
    result = epilogue_reference(a.to(wide) @ widened(b, wide), alpha, beta, source, bias, activation)
    return result.to(out_dtype or dtype)


def _plain(a: Operand) -> tuple[Tensor, torch.dtype]:
    """A with any scales applied, in their precision, and the result's usual dtype."""
    return (a.dequantize(a.scales.dtype), torch.bfloat16) if isinstance(a, Quantised) else (a, a.dtype)


def _of_group(options: dict[str, Any], group: int, rows: int | slice) -> dict[str, Any]:
    chosen = dict(options)
    for name, index in (("bias", group), ("source", rows), ("alpha", group), ("beta", group)):
        value = options.get(name)
        shared = name in ("alpha", "beta") and not (isinstance(value, Tensor) and value.numel() > 1)
        if value is not None and not shared:
            chosen[name] = value[index]
    return chosen


def grouped_gemm(a: Operand, b: Operand, offs: Tensor, **options: Any) -> Tensor:
    a, dtype = _plain(a)
    options["out_dtype"] = options.get("out_dtype") or dtype
    out = a.new_zeros(a.shape[0], b.shape[2], dtype=options["out_dtype"])
    for group, (start, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        if start < end:
            out[start:end] = gemm(a[start:end], b[group], **_of_group(options, group, slice(start, end)))
    return out


def stacked_gemm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    *,
    a_index: Tensor | None = None,
    b_index: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """The two forms whose result is [G,M,N]."""
    a, b = a if a_index is None else a[:, a_index], b if b_index is None else b[b_index]
    if offs is None:
        pairs = list(zip(a, b, strict=True))
    else:
        pairs = [(a[:, start:end], b[start:end]) for start, end in itertools.pairwise([0, *offs.tolist()])]
    return torch.stack([gemm(*pair, **_of_group(options, g, g)) for g, pair in enumerate(pairs)])


def grouped_gemm_list(a_list: Sequence[Tensor], b_list: Sequence[Tensor], **options: Any) -> list[Tensor]:
    return [
        gemm(a, b, **_of_group(options, i, i)) for i, (a, b) in enumerate(zip(a_list, b_list, strict=True))
    ]


def tolerance(shape: Shape) -> float:
    """Relative to an element's scale: the one rounding of the output, and the error of a sum in f32.

    That error walks like the root of K, and drifts with K, since tensor cores truncate after each 16 terms.
    TF32 also drops 13 bits of each operand. The FP8 tensor cores keep about 14 bits of each 128 terms' sum,
    which leaves the worst of millions of elements 2.5e-3 off.
    """
    k = max(shape["ks"]) if "ks" in shape else shape["k"]
    summing = torch.finfo(torch.float32).eps * (16 + 4 * math.sqrt(k) + k / 8)
    summing += 2.0**-8 if "a_format" in shape else 0.0
    return (
        0.51 * torch.finfo(torch_dtype(shape["out_dtype"])).eps + summing + (6e-3 if shape["tf32"] else 0.0)
    )
