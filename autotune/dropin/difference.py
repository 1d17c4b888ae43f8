"""How two launches' results for one tensor differ."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tiletune.autotune.dropin.snapshot import Watched

# Relative RMS that right configurations may differ by, for the coarsest precision that the kernel works in.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "tf32": 4e-3, "float16": 4e-3, "bfloat16": 2e-2}
_NARROWER = 5e-2
_IN_IR = {
    "float16": r"xf16>",
    "bfloat16": r"xbf16>|xf8",
    "tf32": r"inputPrecision = tf32\b",
    "float32": "xf32>",
}
_CHUNK = 1 << 22
_UNRELATED = 0.25
_OTHER_EXTENT = 1.5


@dataclass(frozen=True)
class Difference:
    """`error` is the relative RMS over the elements that either launch changed."""

    error: float = 0.0
    other_layout: bool = False


def tolerance(output: Watched, tensors: Iterable[Watched], kernel: Any) -> float:
    """0 for a kernel of integers only. A compiled `kernel` also shows the precisions used inside."""
    names = {str(t.dtype).removeprefix("torch.") for t in tensors if t.dtype.is_floating_point}
    if output.dtype.is_floating_point and output.dtype.itemsize == 1:
        return _NARROWER
    code = getattr(kernel, "asm", {}).get("ttir", "")
    names |= {name for name, pattern in _IN_IR.items() if re.search(pattern, code)}
    return max((_TOLERANCES.get(name, _TOLERANCES["bfloat16"]) for name in names), default=0.0)


def difference(tensor: Watched, ours: torch.Tensor, theirs: torch.Tensor, allowed: float) -> Difference:
    """`ours` and `theirs` are flat copies of the tensor's bits."""
    if ours.device == theirs.device and torch.equal(ours, theirs):
        return Difference()
    error = _relative_rms(tensor, ours, theirs, in_both=False)
    return Difference(error, error > allowed and _is_other_layout(tensor, ours, theirs, allowed))


def _chunks(tensor: Watched, *copies: torch.Tensor) -> Iterator[list[tuple[torch.Tensor, torch.Tensor]]]:
    """For each copy: its values, and a mask of those that changed. In pieces, as float64 is large."""
    for start in range(0, len(tensor.before), _CHUNK):
        before, *parts = (c[start : start + _CHUNK].to(tensor.bits.device) for c in (tensor.before, *copies))
        yield [(part.view(tensor.dtype).double(), part != before) for part in parts]


def _relative_rms(tensor: Watched, ours: torch.Tensor, theirs: torch.Tensor, in_both: bool) -> float:
    gap = scale = 0.0
    for (a, wrote_a), (b, wrote_b) in _chunks(tensor, ours, theirs):
        counted = wrote_a & wrote_b if in_both else wrote_a | wrote_b
        differs = counted & (a != b) & ~(a.isnan() & b.isnan())
        gap += torch.where(differs, a - b, 0).square().sum().item()
        scale += torch.where(counted & b.isfinite(), b, 0).square().sum().item()
    if gap == 0:
        # float64 cannot tell large integers apart, but their bits were seen to differ.
        return 0.0 if in_both or tensor.dtype.is_floating_point else math.ulp(1.0)
    return math.sqrt(gap / scale) if scale and math.isfinite(gap) else math.inf


def _is_other_layout(tensor: Watched, ours: torch.Tensor, theirs: torch.Tensor, allowed: float) -> bool:
    """A result for each block fills more or less of its tensor, or deals the same total out differently.

    A launch that only leaves some elements out agrees on the rest, and is not excused.
    """
    shared = _relative_rms(tensor, ours, theirs, in_both=True)
    if not allowed < shared < math.inf:
        return False
    (extent_a, total_a, norm), (extent_b, total_b, _) = _written(tensor, ours), _written(tensor, theirs)
    if max(extent_a, extent_b) >= _OTHER_EXTENT * min(extent_a, extent_b):
        return True
    return shared > _UNRELATED and abs(total_a - total_b) <= allowed * norm


def _written(tensor: Watched, bits: torch.Tensor) -> tuple[int, float, float]:
    """Of the changed elements: how far into the tensor they reach, their sum, and their norm."""
    extent, total, squares = 0, 0.0, 0.0
    for index, ((values, wrote),) in enumerate(_chunks(tensor, bits)):
        if wrote.any():
            extent = index * _CHUNK + int(wrote.nonzero()[-1]) + 1
            total += values[wrote].sum().item()
            squares += values[wrote].square().sum().item()
    return extent, total, math.sqrt(squares)
