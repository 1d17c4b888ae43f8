"""Launching a grouped or dense GEMM.

A `Launch` holds all that follows from sizes, strides and the configuration. The public functions keep it,
so a repeated call only hands the compiled kernel its arguments.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton

from tiletune.autotune.declare.runtime import INTERPRETING
from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.launching import mark_written, on_device
from tiletune.kernels.common.relaunch import is_watched, relauncher
from tiletune.kernels.gemm.arguments import Call, check_apart, check_call
from tiletune.kernels.gemm.dispatch import Kernel, choose_kernel
from tiletune.kernels.gemm.variants import check_knobs


class Launch:
    def __init__(self, call: Call, knobs: Mapping[str, Any]) -> None:
        """`call` has been checked."""
        check_knobs(knobs)
        self._knobs, self._device = knobs, call.a.device
        self._out_shape, self._out_dtype = (call.a.shape[0], call.b.shape[-1]), call.result_dtype
        self._is_empty = 0 in self._out_shape
        self._again: tuple[Kernel, Callable[[Any], None]] | None = None

    def __call__(self, call: Call) -> torch.Tensor:
        out = call.out
        if out is None:
            out = torch.empty(*self._out_shape, dtype=self._out_dtype, device=self._device)
        else:
            check_apart(call)
            mark_written(out)
        if self._is_empty:
            return out
        with on_device(self._device):
            if self._again and not is_watched():
                kernel, relaunch = self._again
                relaunch(kernel.arguments(call, out))
            else:
                self._launch_first(choose_kernel(call._replace(out=out), self._knobs), call, out)
        return out

    def _launch_first(self, kernel: Kernel, call: Call, out: torch.Tensor) -> None:
        try:
            compiled = kernel.function[kernel.grid](*kernel.arguments(call, out), **kernel.options)
        except triton.OutOfResources as error:
            raise InputError(f"config does not fit the device: {error}") from None
        if not INTERPRETING and getattr(compiled, "function", None):
            kernel.use_addresses(compiled)
            self._again = kernel, relauncher(compiled, kernel.grid, self._device)


def _launch(call: Call, grouped: bool, knobs: Mapping[str, Any]) -> torch.Tensor:
    check_call(call, grouped)
    return Launch(call, knobs)(call)


def part_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    epilogue = {name: options.pop(name) for name in Call._fields if name in options}
    return epilogue, options


def grouped_gemm(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor, **options: Any) -> torch.Tensor:
    """`options` are the epilogue's arguments and every knob."""
    epilogue, knobs = part_options(options)
    return _launch(Call(a, b, offs, **epilogue), True, knobs)


def gemm(a: torch.Tensor, b: torch.Tensor, **options: Any) -> torch.Tensor:
    epilogue, knobs = part_options(options)
    return _launch(Call(a, b, **epilogue), False, knobs)
