"""Where a kernel runs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from tiletune.autotune.declare.runtime import describe

_HERE = nullcontext()
_SIMULATED_MULTIPROCESSORS = 4


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device's current stream, wherever the tensors are."""
    index = device.index  # None on the CPU
    if index is None or index == torch._C._cuda_getDevice():
        return _HERE
    return torch.cuda.device(device)


def multiprocessors(device: torch.device) -> int:
    return describe(device).multiprocessors or _SIMULATED_MULTIPROCESSORS


def mark_written(tensor: torch.Tensor) -> None:
    """Tells autograd of a write in place, so that a backward pass that saved the tensor fails loudly."""
    torch.autograd.graph.increment_version(tensor)
