"""Where and how a kernel runs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
from torch.autograd.graph import increment_version

from tiletune.autotune.declare.runtime import describe
from tiletune.autotune.values.releases import is_tested_triton

# For every launch. The default differs by release and environment, and changes both rounding and speed.
FP_FUSION = {"enable_fp_fusion": True}
_HERE = nullcontext()
_SIMULATED_MULTIPROCESSORS = 4


def is_current(device: torch.device) -> bool:
    index = device.index  # None on the CPU
    return index is None or index == torch._C._cuda_getDevice()


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device's current stream, wherever the tensors are."""
    return _HERE if is_current(device) else torch.cuda.device(device)


def multiprocessors(device: torch.device) -> int:
    return describe(device).multiprocessors or _SIMULATED_MULTIPROCESSORS


def loads_together(device: torch.device) -> dict[str, int]:
    """A launch's options. With no limit on registers, ptxas saves them by waiting for each load in turn."""
    return {"maxnreg": 128} if describe(device).arch.startswith("sm_") else {}


def triton_is_tested() -> bool:
    """Where not, kernels keep to Triton's public and stable parts."""
    return is_tested_triton(triton.__version__)


def mark_written(tensor: torch.Tensor) -> None:
    """Tells autograd of a write in place, so that a backward pass that saved the tensor fails loudly."""
    increment_version((tensor,))
