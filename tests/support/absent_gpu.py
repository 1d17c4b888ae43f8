"""A Triton driver for an H100 that is not there: kernels really compile and load, and launches do nothing."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget


def install():
    properties = {"max_shared_mem": 232_448, "multiprocessor_count": 132}
    utils = SimpleNamespace(
        get_device_properties=lambda device: properties,
        load_binary=lambda *args: (1, 1, 32, 0, 1024),
        unload_module=lambda module: None,
    )
    driver = SimpleNamespace(
        utils=utils,
        launcher_cls=lambda *args: lambda *args: None,
        get_current_device=lambda: 0,
        get_current_stream=lambda device=None: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_active_torch_device=lambda: torch.device("cpu"),
    )
    triton.runtime.driver.set_active(driver)
    return driver
