"""The device and the software that this process runs kernels on."""

import functools

import pynvml
import torch
import triton

from tiletune.autotune.values.dtypes import DTYPES
from tiletune.autotune.values.records import INTERPRETER, Device, Environment
from tiletune.autotune.values.releases import is_tested_triton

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


if INTERPRETING and is_tested_triton(triton.__version__):
    from tiletune.autotune.declare import interpreter

    interpreter.mend()
