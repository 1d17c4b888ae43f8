"""bf16 and FP8 in Triton's interpreter.

numpy has neither, so the interpreter holds their bits as unsigned integers, and would compute on those. Here
they are widened to f32 for each operation, and the result is rounded as a GPU rounds it.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import interpreter as memory
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

Method = Callable[..., Any]
_FP8 = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
_FP8_VALUES = {
    name: torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().numpy()
    for name, dtype in _FP8.items()
}
_NARROW = {"bf16", *_FP8}
_SIGN = 0x80


def mend() -> None:
    repairs: dict[type, dict[str, Callable[[Method], Method]]] = {
        InterpreterBuilder: {
            **dict.fromkeys(("binary_op", "unary_op", "create_clampf", "create_fma"), _elementwise),
            **dict.fromkeys(("cast_impl", "create_fp_to_fp"), _cast),
            "create_dot": _dot,
            "create_atomic_rmw": _atomic,
        },
        ReduceOps: dict.fromkeys(("sum", "min_max"), _along_an_axis),
        ScanOps: dict.fromkeys(("cumsum", "cumprod"), _along_an_axis),
    }
    for cls, methods in repairs.items():
        for name, repair in methods.items():
            setattr(cls, name, repair(getattr(cls, name)))
    InterpreterBuilder.get_bf16 = lambda self, value: _narrow(np.array([value]), tl.bfloat16)
    # tl.dot_scaled, which Triton 3.6 cannot interpret, would take bf16 through f16.
    if decode := getattr(interpreter, "_mxfp_value_handle_to_float32", None):
        interpreter._mxfp_value_handle_to_float32 = lambda x: _widen(x).data if _is_narrow(x) else decode(x)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _NARROW


def _widen(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    if value.dtype.scalar == tl.bfloat16:
        return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return TensorHandle(_FP8_VALUES[value.dtype.scalar.name][value.data], tl.float32)


def _narrow(values: Any, dtype: tl.dtype, truncate: bool = False) -> TensorHandle:
    """Rounds to nearest, ties to even, or with `truncate` towards zero."""
    if dtype != tl.bfloat16:
        return TensorHandle(_to_fp8(np.asarray(values, np.float64), _FP8_VALUES[dtype.name], truncate), dtype)
    bits = np.asarray(values, np.float32).view(np.uint32)
    rounded = bits if truncate else bits + 0x7FFF + ((bits >> 16) & 1)
    return TensorHandle(np.where(np.isnan(values), 0x7FFF, rounded >> 16).astype(np.uint16), dtype)


def _to_fp8(values: Any, table: Any, truncate: bool) -> Any:
    """What is too large becomes the largest finite value, as with the `satfinite` that Triton emits."""
    steps = table[:_SIGN][np.isfinite(table[:_SIGN])].astype(np.float64)
    sizes = np.fmin(np.abs(values), steps[-1])
    codes = np.searchsorted(steps, sizes, side="right") - 1
    if not truncate:
        middle = (steps[codes] + np.append(steps[1:], np.inf)[codes]) / 2
        codes += (sizes > middle) | ((sizes == middle) & (codes % 2 == 1))
    has_one_zero = np.isnan(table[_SIGN])  # the other zero's bits are then the only NaN
    codes |= np.where(np.signbit(values) & ~(has_one_zero & (codes == 0)), _SIGN, 0)
    return np.where(np.isnan(values), _SIGN if has_one_zero else _SIGN - 1, codes).astype(np.uint8)


def _elementwise(method: Method) -> Method:
    @functools.wraps(method)
    def mended(self: Any, first: TensorHandle, *rest: Any) -> TensorHandle:
        is_narrow = _is_narrow(first)
        result = method(self, *map(_widen, (first, *rest))) if is_narrow else method(self, first, *rest)
        if result.data.dtype == np.bool_:  # a comparison would keep the type of its operands
            result.dtype = tl.int1
            return result
        return _narrow(result.data, first.dtype.scalar) if is_narrow else result

    return mended


def _cast(method: Method) -> Method:
    @functools.wraps(method)
    def mended(self: Any, source: TensorHandle, target: Any, *rounding: Any) -> TensorHandle:
        if target.scalar.name in _NARROW and source.dtype.scalar != tl.float8e4b15:
            return _narrow(_widen(source).data, target.scalar, truncate=rounding == (ir.ROUNDING_MODE.RTZ,))
        if _is_narrow(source) and target.scalar != tl.float8e4b15:
            return TensorHandle(_widen(source).data.astype(interpreter._get_np_dtype(target)), target.scalar)
        return method(self, source, target, *rounding)

    return mended


def _dot(method: Method) -> Method:
    return functools.wraps(method)(lambda self, a, b, *rest: method(self, _widen(a), _widen(b), *rest))


def _along_an_axis(method: Method) -> Method:
    @functools.wraps(method)
    def mended(self: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_narrow(input.handle):
            return method(self, input, *args, **kwargs)

        def narrowed(result: Any) -> Any:
            if isinstance(result, tuple | list):
                return type(result)(map(narrowed, result))
            if result.dtype != tl.float32:  # an index
                return result
            data = _narrow(result.handle.data, input.dtype).data
            return self.to_tensor(data if result.type.is_block() else data.item(), input.dtype)

        return narrowed(method(self, self.to_tensor(_widen(input.handle).data, tl.float32), *args, **kwargs))

    return mended


def _atomic(method: Method) -> Method:
    @functools.wraps(method)
    def mended(self: Any, operation: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> TensorHandle:
        if operation != ir.ATOMIC_OP.FADD or not _is_narrow(values):
            return method(self, operation, pointers, values, mask, *rest)
        # Programs run one at a time, so only the elements of this call can meet at an address.
        addresses, waiting = pointers.data.flatten(), mask.data.flatten()
        added, before = _widen(values).data.flatten(), np.zeros(addresses.shape, values.data.dtype)
        while waiting.any():
            now, places = np.zeros_like(waiting), np.flatnonzero(waiting)
            now[places[np.unique(addresses[places], return_index=True)[1]]] = True
            before = memory.load(addresses, now, before, before.dtype)
            sums = _widen(TensorHandle(before, values.dtype)).data + added
            memory.store(addresses, _narrow(sums, values.dtype.scalar).data, now)
            waiting &= ~now
        return TensorHandle(before.reshape(pointers.data.shape), values.dtype.scalar)

    return mended
