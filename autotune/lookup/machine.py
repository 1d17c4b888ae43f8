"""This machine's device, found without torch."""

import ctypes
import os

from tiletune.autotune.values.records import INTERPRETER

_DRIVER = "libcuda.so.1"


def wants_interpreter() -> bool:
    """TRITON_INTERPRET as Triton reads it, for those who must know before they import Triton."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def device_name() -> str:
    """What a program here gets as `cuda:0`; the interpreter where there is none, or Triton is told to use it.

    Only CUDA's driver can say: NVML numbers cards by their slots, and knows nothing of CUDA_VISIBLE_DEVICES,
    CUDA_DEVICE_ORDER or the choice of a MIG instance. Asking makes no context, so it takes no GPU memory.
    """
    if wants_interpreter():
        return INTERPRETER
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return INTERPRETER
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
    )
    return INTERPRETER if failed else name.value.decode()
