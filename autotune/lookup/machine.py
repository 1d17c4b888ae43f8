"""This machine's device, found without torch."""

import os

import pynvml

from tiletune.autotune.values.records import INTERPRETER


def device_name() -> str:
    """The first visible GPU; the interpreter where there is none, or where Triton is told to use it."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on") or first in ("", "-1"):
        return INTERPRETER
    try:
        pynvml.nvmlInit()
        if first.isdecimal():
            return pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(int(first)))
        return pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByUUID(first))
    except pynvml.NVMLError:
        return INTERPRETER
