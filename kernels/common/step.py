"""A small launch, kept so that it can be repeated cheaply."""

from collections.abc import Callable, Sequence
from typing import Any

import triton
from torch import Tensor

from tiletune.kernels.common.launching import FP_FUSION
from tiletune.kernels.common.relaunch import Changing, can_relaunch, is_watched, relauncher


class Step:
    """The kernel takes a call's tensors, and then `fixed`. Calls may differ only in their addresses."""

    def __init__(self, kernel: triton.JITFunction, programs: int, *fixed: Any, **options: Any) -> None:
        self._kernel, self._grid, self._fixed, self._options = kernel, (programs, 1, 1), fixed, options
        self._compiled: Any = None
        self._relaunch: Callable[[Sequence[Any]], None] | None = None

    def __call__(self, first: Tensor, *others: Tensor | None) -> None:
        """On the current device."""
        tensors = first, *others
        if not self._relaunch and can_relaunch(self._compiled):
            changing = [None if tensor is None else Changing(i) for i, tensor in enumerate(tensors)]
            self._relaunch = relauncher(self._compiled, self._grid, first.device, [*changing, *self._fixed])
        if self._relaunch and not is_watched():
            self._relaunch(tensors)
        elif self._grid[0]:
            self._compiled = self._kernel[self._grid](*tensors, *self._fixed, **self._options, **FP_FUSION)
