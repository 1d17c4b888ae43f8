"""The device and the software that this process runs kernels on."""

import functools
from typing import Any

import pynvml
import torch
import triton

from tiletune.autotune.values.dtypes import DTYPES
from tiletune.autotune.values.records import INTERPRETER, Device, Environment

INTERPRETING: bool = triton.knobs.runtime.interpret


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, DTYPES[name][0])


@functools.cache
def describe(device: torch.device) -> Device:
    if INTERPRETING or device.type != "cuda":
        return Device(INTERPRETER, "cpu", 0)
    card = torch.cuda.get_device_properties(device)
    arch = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    return Device(card.name, arch, card.multi_processor_count)


@functools.cache
def environment() -> Environment:
    torch_version = str(torch.__version__).split("+")[0]
    if INTERPRETING:
        return Environment(triton.__version__, torch_version)
    try:
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError:
        driver = ""
    return Environment(
        triton.__version__, torch_version, torch.version.hip or torch.version.cuda or "", driver
    )


def _mend_interpreter_ranges() -> None:
    """Before Triton 3.8 the interpreter calls int() on a one-element array, which numpy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: type, scope: Any) -> None:
        patch(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())  # type: ignore[attr-defined]

    interpreter._patch_lang_tensor = patch_and_mend


if INTERPRETING and triton.__version__.startswith(("3.6.", "3.7.")):
    _mend_interpreter_ranges()
