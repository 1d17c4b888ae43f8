"""Triton's real launchers over a stand-in for CUDA's driver, which shows what a GPU would be sent."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.nvidia import driver as nvidia
from triton.runtime.jit import JITFunction

from support.cross_compile import TARGETS, pretend

_REPORT = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint32), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)
_kept = []


class Sent(NamedTuple):
    cubin: Path
    grid: list[int]
    block: list[int]
    shared_bytes: int
    parameters: list[bytes]


def record_launches(folder):
    """From now on this process launches as if on an H100. Returns the list of `Sent` that it fills."""
    library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_suffix(".c")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia.include_dirs[0]}"]
    subprocess.run(["gcc", *flags, source, "-o", library], check=True)
    os.environ |= {"TRITON_LIBCUDA_PATH": str(folder)}
    stand_in = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    sys.setdlopenflags(os.RTLD_LAZY)  # the driver's other functions are never called
    run, launches, loaded = JITFunction.run, [], {}
    pretend("sm_90")
    JITFunction.run = run
    active = triton.runtime.driver.active
    active.utils, active.launcher_cls = nvidia.CudaUtils(), nvidia.CudaLauncher
    active.utils.get_device_properties = lambda _: {"max_shared_mem": TARGETS["sm_90"].shared_bytes}
    active.utils.load_binary = lambda *_: (1, len(loaded) + 1, 0, 0, 1024)
    active.utils.unload_module = lambda _: None

    def note(module, function, name, files, key):
        entry = re.search(r"\.entry [^)]*", Path(files[f"{name}.ptx"]).read_text())[0]
        lines = entry.split(".param")[1:]
        sizes = [128 if "[128]" in line else int(re.search(r"\d+", line)[0]) // 8 for line in lines]
        loaded[function] = Path(files[f"{name}.cubin"]), sizes

    def report(config, function, parameters):
        cubin, sizes = loaded[function]
        values = [ctypes.string_at(parameters[i], size) for i, size in enumerate(sizes)]
        launches.append(Sent(cubin, config[:3], config[3:6], config[6], values))

    triton.knobs.runtime.kernel_load_end_hook.add(note)
    _kept.append(_REPORT(report))
    ctypes.c_void_p.in_dll(stand_in, "on_launch").value = ctypes.cast(_kept[-1], ctypes.c_void_p).value
    return launches
