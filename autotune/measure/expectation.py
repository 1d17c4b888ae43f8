"""What one output should be, and how far from it an element may lie."""

import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from tiletune.autotune.declare.tunable import Tolerance
from tiletune.autotune.measure.guards import bits
from tiletune.autotune.values.errors import KernelError

_CHUNK = 1 << 26
# Units in the last place, and multiples of the reference's own error. Sums in f32 differ by their order,
# which half precision hides in its last bit.
_HALF_ALLOWANCE, _WIDE_ALLOWANCE = (2, 4), (16, 8)
_USELESS_BOUND = 0.5
# An FP8 result is worked out in half precision or better, and rounded once. An element near a tie may land
# a whole step away, which is 12% or 25%. But that happens only as often as the error before rounding allows,
# so the mean error is held to the bound of half precision, with a few steps to spare for a small output.
_BEFORE_FP8 = _HALF_ALLOWANCE[0] * torch.finfo(torch.bfloat16).eps
_SPARE_STEPS = 3


class MismatchError(Exception):
    """A result is wrong. `error` is relative to the output's scale, where there is a figure."""

    def __init__(self, reason: str, error: float | None = None) -> None:
        super().__init__(reason)
        self.error = error if error is not None and math.isfinite(error) else None


class _Bounds(NamedTuple):
    """`worst` and `mean` are shares of the scale. An element may meet either `worst`, or rtol and atol."""

    worst: float = 0.0
    rtol: float = 0.0
    atol: float = 0.0
    mean: float = math.inf


class Expectation:
    """`plain` is the reference's result at the inputs' dtype, and `precise` at a higher one.

    An element's scale is its magnitude, or the output's root mean square if that is larger.
    """

    def __init__(self, name: str, plain: torch.Tensor, precise: torch.Tensor, tolerance: Tolerance) -> None:
        self.name, self._shape, self._dtype = name, plain.shape, plain.dtype
        self._exact = not (plain.is_floating_point() or plain.is_complex()) or _is_code(plain, tolerance)
        self.is_empty, self.is_all_nan = not plain.numel(), False
        if self._exact:
            self._truth = bits(plain).flatten().clone()
            return
        low = _real(plain)
        wide = torch.float64 if low.element_size() >= 4 else torch.float32
        self._truth = _real(precise).to(wide, copy=True)
        self._finite, squares = True, 0.0
        for truth, rounded in self._chunks(low):
            finite = rounded.isfinite() & truth.isfinite()
            if not finite.all():
                self._finite = False
                truth.copy_(torch.where(finite, truth, rounded))
            squares += float(torch.linalg.vector_norm(truth.nan_to_num(0, 0, 0), dtype=torch.float64)) ** 2
        self.is_all_nan = not self._finite and bool(self._truth.isnan().all())
        limits = torch.finfo(low.dtype)
        self._rms = max(math.sqrt(squares / max(low.numel(), 1)), limits.tiny)
        self._bounds = self._derive_bounds(low, limits) if tolerance is None else _given_bounds(tolerance)

    def _mean_error(self, flat: torch.Tensor) -> float:
        return sum(float(self._errors(*pair)[1].sum()) for pair in self._chunks(flat)) / max(flat.numel(), 1)

    def _derive_bounds(self, low: torch.Tensor, limits: torch.finfo) -> _Bounds:
        own = max((float(self._errors(*pair)[1].max()) for pair in self._chunks(low)), default=0.0)
        ulps, multiple = _HALF_ALLOWANCE if limits.bits <= 16 else _WIDE_ALLOWANCE
        if limits.bits == 8:  # the precise result is rounded to FP8 as well
            bound = limits.eps + _BEFORE_FP8 + multiple * max(own - limits.eps, 0.0)
        else:
            bound = ulps * limits.eps + multiple * max(own - limits.eps / 2, 0.0)
        if not bound <= _USELESS_BOUND:
            raise KernelError(
                f"the reference's {self.name} changes by {own:.0%} with the precision of its inputs, "
                "so no bound follows from it: give tolerance="
            )
        if limits.bits > 8:
            return _Bounds(bound)
        spare = _SPARE_STEPS * limits.eps / max(low.numel(), 1)
        return _Bounds(bound, mean=_BEFORE_FP8 + multiple * self._mean_error(low) + spare)

    def _chunks(self, flat: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for start in range(0, flat.numel(), _CHUNK):
            truth = self._truth[start : start + _CHUNK]
            yield truth, flat[start : start + _CHUNK].to(truth)

    def _errors(self, truth: torch.Tensor, got: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Absolute errors, and errors relative to the scale. An unexpected NaN stays NaN."""
        absolute = (got - truth).abs_()
        if not self._finite:
            absolute[(got == truth) | (got.isnan() & truth.isnan())] = 0
            truth = truth.nan_to_num(0, 0, 0)
        return absolute, absolute / truth.abs().clamp_min_(self._rms)

    def check(self, result: Any) -> float:
        """Returns the largest error relative to the scale, or raises MismatchError."""
        if not isinstance(result, torch.Tensor):
            raise MismatchError(f"{self.name} is {type(result).__name__}, but the reference gives a tensor")
        if result.shape != self._shape or result.dtype != self._dtype:
            raise MismatchError(
                f"{self.name} is {result.dtype} {list(result.shape)}, "
                f"but the reference gives {self._dtype} {list(self._shape)}"
            )
        if self._exact:
            flat = bits(result).flatten().to(self._truth.device)
            if not torch.equal(flat, self._truth):
                raise MismatchError(self._describe(flat != self._truth, flat, 0))
            return 0.0
        worst, bounds = 0.0, self._bounds
        for index, (truth, got) in enumerate(self._chunks(_real(result))):
            absolute, relative = self._errors(truth, got)
            largest = float(relative.max())
            if not largest <= bounds.worst:
                inside = absolute <= bounds.atol + bounds.rtol * truth.nan_to_num(0, 0, 0).abs()
                if (bad := ~(inside | (relative <= bounds.worst))).any():
                    raise MismatchError(self._describe(bad, got, index * _CHUNK), largest)
            worst = max(worst, largest)
        if bounds.mean < math.inf and (mean := self._mean_error(_real(result))) > bounds.mean:
            raise MismatchError(
                f"{self.name}: its elements are off by {100 * mean:.3g}% on average, "
                f"and at most {100 * bounds.mean:.3g}% is allowed",
                worst,
            )
        return worst

    def _describe(self, bad: torch.Tensor, got: torch.Tensor, start: int) -> str:
        first, count = int(bad.to(torch.uint8).argmax()), int(bad.sum())
        element = (start + first) // (2 if self._dtype.is_complex else 1)
        place = [element // math.prod(self._shape[i + 1 :]) % size for i, size in enumerate(self._shape)]
        value, truth = got[first].item(), self._truth[start + first].item()
        kind = "NaN, so unwritten or computed from unwritten memory" if value != value else "off"
        return (
            f"{self.name}: {count} of {bad.numel()} elements are {kind}; "
            f"the first is {place}: got {value:.7g}, expected {truth:.7g}"
        )


def _is_code(tensor: torch.Tensor, tolerance: Tolerance) -> bool:
    """torch cannot unpack pairs of FP4, and a step of a scale in E8M0 doubles it."""
    is_scale = tensor.dtype == torch.float8_e8m0fnu and tolerance is None
    return is_scale or tensor.dtype == torch.float4_e2m1fn_x2


def _given_bounds(tolerance: Any) -> _Bounds:
    named: Mapping[str, Any] = {"worst": tolerance}
    if isinstance(tolerance, Mapping) and tolerance.keys() <= set(_Bounds._fields):
        named = tolerance
    elif isinstance(tolerance, tuple | list) and len(tolerance) == 2:
        named = dict(zip(("rtol", "atol"), tolerance, strict=True))
    if not all(isinstance(bound, numbers.Real) and 0 <= float(bound) < math.inf for bound in named.values()):
        raise KernelError(
            "tolerance must be a number, (rtol, atol) or a mapping of rtol, atol, worst and mean, "
            f"finite and not negative; got {tolerance!r}"
        )
    if named.keys() == {"mean"}:
        raise KernelError("tolerance has a mean but no bound for one element: add worst, rtol or atol")
    return _Bounds(**{name: float(bound) for name, bound in named.items()})


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().flatten()
