"""How two launches' results for one tensor differ."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tiletune.autotune.dropin.arguments import TensorArgument
from tiletune.autotune.dropin.saved_tensors import SavedTensor, where_it_fits
from tiletune.autotune.dropin.undoable_launches import TensorResult

# Relative RMS that right configurations may differ by, for the coarsest precision that the kernel works in.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "tf32": 4e-3, "float16": 4e-3, "bfloat16": 2e-2}
_NARROWER = 5e-2
_IN_IR = {
    "float16": r"xf16>",
    "bfloat16": r"xbf16>|xf8",
    "tf32": r"inputPrecision = tf32\b",
    "float32": "xf32>",
}
# An element that cancels to nothing has the rounding error of its largest neighbours, so one element's
# bound is the tolerance times the larger of these multiples of the largest element and of the RMS.
_TIMES_LARGEST, _TIMES_RMS = 2, 8
_ROUNDINGS = 4
_ENOUGH_TO_JUDGE_NOISE = 64
_CHUNK = 1 << 22
_UNRELATED = 0.25
_OTHER_EXTENT = 1.5


@dataclass(frozen=True)
class Difference:
    """`error` is the relative RMS over the elements that either launch wrote, and `gap` their distance.

    `fault` is empty where the two agree. Otherwise it ends a sentence that starts "It differs".
    """

    error: float = 0.0
    gap: float = 0.0
    fault: str = ""
    other_layout: bool = False


def tolerance(arguments: Iterable[TensorArgument], kernels: Iterable[Any]) -> float:
    """0 for a kernel of integers only. The compiled `kernels` also show the precisions used inside."""
    names = {str(each.dtype).removeprefix("torch.") for each in arguments if each.dtype.is_floating_point}
    for code in (getattr(kernel, "asm", {}).get("ttir", "") for kernel in kernels):
        names |= {name for name, pattern in _IN_IR.items() if re.search(pattern, code)}
    return max((_TOLERANCES.get(name, _TOLERANCES["bfloat16"]) for name in names), default=0.0)


@dataclass(frozen=True)
class _Piece:
    """Some elements of a result. `held` is what they were before it."""

    values: torch.Tensor
    held: torch.Tensor
    changed: torch.Tensor
    written: torch.Tensor


def _pieces(tensor: SavedTensor, result: TensorResult) -> Iterator[_Piece]:
    """In pieces, as float64 is large."""
    for start in range(0, len(tensor.before), _CHUNK):
        part, device = slice(start, start + _CHUNK), tensor.bits.device
        before, bits = tensor.before[part].to(device), result.bits[part].to(device)
        changed = bits != before
        written = changed if result.rewritten is None else changed | result.rewritten[part].to(device)
        yield _Piece(bits.view(tensor.dtype).double(), before.view(tensor.dtype).double(), changed, written)


def _pairs(
    tensor: SavedTensor, ours: TensorResult, theirs: TensorResult
) -> Iterator[tuple[_Piece, _Piece, torch.Tensor]]:
    """With the size of each element's difference, which is infinite where only one is a NaN."""
    for a, b in zip(_pieces(tensor, ours), _pieces(tensor, theirs), strict=True):
        is_same = (a.values == b.values) | (a.values.isnan() & b.values.isnan())
        gaps = (a.values - b.values).abs().nan_to_num(math.inf, math.inf)
        yield a, b, gaps.masked_fill(is_same, 0)


def _finite(values: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    return torch.where(counted & values.isfinite(), values.abs(), 0)


def difference(tensor: SavedTensor, ours: TensorResult, theirs: TensorResult, allowed: float) -> Difference:
    if _are_equal(ours.bits, theirs.bits) and (
        not (ours.exact and theirs.exact) or _are_equal(ours.rewritten, theirs.rewritten)
    ):
        return Difference()
    if tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1:
        allowed = _NARROWER
    distance = _distance(tensor, ours, theirs, in_both=False)
    error = distance.relative
    if not error and not allowed and not _are_equal(ours.bits, theirs.bits):
        error = math.ulp(1.0)  # float64 cannot tell large integers apart
    unwritten = _unwritten(tensor, ours, theirs) if ours.exact and theirs.exact else ""
    gap = math.inf if unwritten else distance.gap
    if error > allowed:
        fault = unwritten or f"by a relative RMS of {error:.2g}; {allowed:.2g} is allowed"
        return Difference(error, gap, fault, _is_other_layout(tensor, ours, theirs, allowed))
    # An integer that comes of floats, such as an argmax, may turn on one rounding.
    if unwritten or not error or not tensor.dtype.is_floating_point:
        return Difference(error, gap, unwritten)
    bound = allowed * max(_TIMES_LARGEST * distance.largest, _TIMES_RMS * distance.rms)
    fault = _outliers(tensor, ours, theirs, bound)
    if not fault and not (ours.exact and theirs.exact):
        fault = _not_updated(tensor, ours, theirs, allowed)
    return Difference(error, gap, fault)


def _are_equal(ours: torch.Tensor | None, theirs: torch.Tensor | None) -> bool:
    if ours is None or theirs is None or ours is theirs:
        return ours is theirs
    return where_it_fits(torch.equal, ours, theirs)


@dataclass(frozen=True)
class _Distance:
    """`gap` is the norm of the difference. `largest` and `rms` are of the second result."""

    gap: float
    relative: float
    largest: float
    rms: float


def _distance(tensor: SavedTensor, ours: TensorResult, theirs: TensorResult, in_both: bool) -> _Distance:
    gap = scale = largest = count = 0.0
    for a, b, gaps in _pairs(tensor, ours, theirs):
        counted = a.written & b.written if in_both else a.written | b.written
        sizes = _finite(b.values, counted)
        gap += torch.where(counted, gaps, 0).square().sum().item()
        scale += sizes.square().sum().item()
        largest, count = max(largest, sizes.max().item()), count + counted.sum().item()
    relative = math.sqrt(gap / scale) if scale and math.isfinite(gap) else math.inf
    return _Distance(math.sqrt(gap), relative if gap else 0.0, largest, math.sqrt(scale / max(count, 1)))


def _described(masks: Iterable[torch.Tensor]) -> str:
    """How many elements the pieces of a mask mark, and the first. Empty where there is none."""
    count, first = 0, 0
    for index, mask in enumerate(masks):
        if marked := int(mask.sum()):
            first = first if count else index * _CHUNK + int(mask.byte().argmax())
            count += marked
    return f"in {count:,} element{'s' * (count > 1)}, from index {first:,}" if count else ""


def _unwritten(tensor: SavedTensor, ours: TensorResult, theirs: TensorResult) -> str:
    """A launch may leave out an element that the caller has filled with its answer, as by `torch.zeros`."""
    is_filled = where_it_fits(lambda before: bool((before == before[0]).all()), tensor.before)

    def only_by(first: TensorResult, second: TensorResult) -> str:
        return _described(
            a.written & ~b.written & ((gaps > 0) if is_filled else (gaps > 0) | (a.held != 0))
            for a, b, gaps in _pairs(tensor, first, second)
        )

    if missing := only_by(theirs, ours):
        return f"{missing}, which it does not write"
    return f"{extra}, which only it writes" if (extra := only_by(ours, theirs)) else ""


def _outliers(tensor: SavedTensor, ours: TensorResult, theirs: TensorResult, bound: float) -> str:
    step = torch.finfo(tensor.dtype).eps
    far = _described(
        gaps > bound + step * _finite(b.values, b.written) for _, b, gaps in _pairs(tensor, ours, theirs)
    )
    return f"{far}, by more than {bound:.2g}" if far else ""


def _not_updated(tensor: SavedTensor, ours: TensorResult, theirs: TensorResult, allowed: float) -> str:
    """A small step taken in place hides among the values, but not among the other steps."""
    noise = largest_step = 0.0
    in_both = 0
    for a, b, gaps in _pairs(tensor, ours, theirs):
        both = a.changed & b.changed
        noise = max(noise, _finite(gaps, both).max().item())
        largest_step = max(largest_step, _finite(b.values - b.held, both).max().item())
        in_both += int(both.sum())
    if in_both < _ENOUGH_TO_JUDGE_NOISE:
        return ""
    bound, step = _ROUNDINGS * noise + allowed * largest_step, _ROUNDINGS * torch.finfo(tensor.dtype).eps
    skipped = _described(
        (a.changed != b.changed) & (gaps > bound + step * b.held.abs())
        for a, b, gaps in _pairs(tensor, ours, theirs)
    )
    return f"{skipped}, which only one of the two updates" if skipped else ""


def _is_other_layout(tensor: SavedTensor, ours: TensorResult, theirs: TensorResult, allowed: float) -> bool:
    """A result for each block fills more or less of its tensor, or deals the same total out differently.

    A launch that only leaves some elements out agrees on the rest, and is not excused.
    """
    shared = _distance(tensor, ours, theirs, in_both=True).relative
    if not allowed < shared < math.inf:
        return False
    a, b = _totals(tensor, ours), _totals(tensor, theirs)
    if max(a.extent, b.extent) >= _OTHER_EXTENT * min(a.extent, b.extent):
        return True
    return shared > _UNRELATED and abs(a.sum - b.sum) <= allowed * a.norm


@dataclass(frozen=True)
class _Totals:
    """Of the written elements. `extent` is how far into the tensor they reach."""

    extent: int
    sum: float
    norm: float


def _totals(tensor: SavedTensor, result: TensorResult) -> _Totals:
    extent, total, squares = 0, 0.0, 0.0
    for index, piece in enumerate(_pieces(tensor, result)):
        if piece.written.any():
            extent = index * _CHUNK + int(piece.written.nonzero()[-1]) + 1
            total += piece.values[piece.written].sum().item()
            squares += piece.values[piece.written].square().sum().item()
    return _Totals(extent, total, math.sqrt(squares))


def count_written(tensor: SavedTensor, result: TensorResult) -> int:
    if result.rewritten is None:
        return where_it_fits(lambda old, new: _count(old != new), tensor.before, result.bits)
    return where_it_fits(
        lambda old, new, mask: _count((old != new).logical_or_(mask)),
        tensor.before,
        result.bits,
        result.rewritten,
    )


def _count(mask: torch.Tensor) -> int:
    """torch sums a mask by way of a copy that is eight times as large."""
    return int(sum(piece.sum() for piece in mask.split(_CHUNK)))


def is_blank(tensor: SavedTensor, result: TensorResult) -> bool:
    """Whether it wrote nothing but zeros and NaNs, as a kernel does on dummy data whatever its faults."""
    return not any((piece.written & (piece.values.abs() > 0)).any() for piece in _pieces(tensor, result))
