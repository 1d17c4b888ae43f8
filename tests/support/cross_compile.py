"""Compiles what a real launcher would launch, for a GPU that is not there.

    def calls():                                  # at the top level of a test module
        tiletune.fast_divmod(torch.empty(1 << 20, dtype=torch.int32), 7)

    (kernel,) = cross_compile(calls, ["sm_90"])["sm_90"]

`calls` runs on CPU tensors in a process without TRITON_INTERPRET. Nothing is launched or written.
A script that has not set that variable can use `pretend` itself.
"""

import contextlib
import functools
import gc
import inspect
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from support.cli import ROOT, environment


@dataclass(frozen=True)
class Target:
    name: str
    backend: str
    arch: int | str
    warp_size: int
    multiprocessors: int
    shared_bytes: int


TARGETS = {
    "sm_80": Target("NVIDIA A100-SXM4-80GB", "cuda", 80, 32, 108, 166_912),
    "sm_90": Target("NVIDIA H100 80GB HBM3", "cuda", 90, 32, 132, 232_448),
    "sm_100": Target("NVIDIA B200", "cuda", 100, 32, 148, 232_448),
    "gfx942": Target("AMD Instinct MI300X", "hip", "gfx942", 64, 304, 65_536),
}


@dataclass(frozen=True)
class Compiled:
    """One launch. Launches that share a binary have the same `hash`."""

    name: str
    hash: str
    grid: tuple
    shared_bytes: int
    ttgir: str
    assembly: str  # PTX or AMDGCN
    binary: bytes

    @property
    def registers(self):
        return self._resource("REG", r"\.vgpr_count:\s+(\d+)")

    @property
    def spills(self):
        return self._resource("STACK", r"\.vgpr_spill_count:\s+(\d+)")

    @property
    def sass(self):
        return cuobjdump(self.binary, "-sass")

    def _resource(self, nvidia_label, amd_pattern):
        on_amd = re.search(amd_pattern, self.assembly)
        return int((on_amd or re.search(rf"{nvidia_label}:(\d+)", cuobjdump(self.binary, "-res-usage")))[1])


def cuobjdump(binary, option):
    import triton

    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary)
        command = [tool, option, file.name]
        return subprocess.run(
            command, capture_output=True, text=True, check=True, env={"PATH": tool.parent}
        ).stdout


def main_loops(sass):
    """The instructions of the innermost loop around each wgmma."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?) *;", sass)}
    jumps = ((re.search(r"BRA.* 0x(\w+)", text), at) for at, text in code.items())
    loops = [range(int(jump[1], 16), at + 1) for jump, at in jumps if jump]
    around = ([loop for loop in loops if at in loop] for at, text in code.items() if "GMMA" in text)
    inner = {min(found, key=len) for found in around if found}
    return [text for at, text in code.items() if any(at in loop for loop in inner)]


class _Driver:
    def __init__(self, target):
        self.target = target

    def get_current_device(self):
        return self.target.name  # Triton keeps one cache of kernels for each of these

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget(self.target.backend, self.target.arch, self.target.warp_size)


def pretend(arch):
    """From now on this process compiles for `arch` in place of launching. Returns the list that it fills."""
    import triton
    from triton.runtime.jit import JITFunction

    from tiletune.autotune.declare import runtime
    from tiletune.autotune.values.records import Device
    from tiletune.kernels.common import checks

    assert not runtime.INTERPRETING, "nothing compiles in a process that has TRITON_INTERPRET set"
    target, launches, run, describe = TARGETS[arch], [], JITFunction.run, runtime.describe

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        assembly = kernel.asm["ptx" if target.backend == "cuda" else "amdgcn"]
        sizes, shared = () if callable(grid) else grid, kernel.metadata.shared
        launches.append(
            Compiled(kernel.name, kernel.hash, sizes, shared, kernel.asm["ttgir"], assembly, kernel.kernel)
        )
        return kernel

    def pretended(device):
        return Device(target.name, arch, target.multiprocessors)

    triton.runtime.driver.set_active(_Driver(target))
    JITFunction.run = compile_only
    checks.INTERPRETING = True  # there it means only that CPU tensors are welcome
    for name, module in list(sys.modules.items()):
        if name.startswith("tiletune.") and vars(module).get("describe") is describe:
            module.describe = pretended
    return launches


def cross_compile(calls, targets=tuple(TARGETS)):
    """Target to the launches that `calls()` makes there, in order."""
    env = environment(TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    request = _compilers().submit
    return {arch: request(inspect.getfile(calls), calls.__name__, arch, env) for arch in targets}


class _Compilers:
    """One process imports torch and Triton for the whole session. It ends when this one does."""

    def __init__(self):
        self._connection, theirs = multiprocessing.Pipe()
        env = environment(TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
        env["PYTHONPATH"] += f":{ROOT / 'tests'}"
        program = f"from {__name__} import _serve; _serve({theirs.fileno()})"
        command = [sys.executable, "-c", program]
        with theirs:
            self._process = subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()])

    def submit(self, *request):
        try:
            self._connection.send(request)
            launches, failure = self._connection.recv()
        except BaseException:  # as at a time limit: the late reply must not go to the next test
            _compilers.cache_clear()
            self._process.kill()
            raise
        assert not failure, failure
        return launches


@functools.cache
def _compilers():
    return _Compilers()


def _launches(file, name, arch, env):
    os.environ.update(env)
    launches = pretend(arch)
    runpy.run_path(file)[name]()
    return launches


def _serve(descriptor):
    import torch._dynamo  # noqa: F401  (an operator's first call imports it)
    import triton.runtime.cache

    import tiletune.kernels.common.checks  # noqa: F401

    triton.runtime.cache.triton_key()
    gc.freeze()
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError):
        while request := connection.recv():
            # A process for each, so that nothing remembered about one device is used for the next.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
                try:
                    reply = child.submit(_launches, *request).result(), None
                except Exception:
                    reply = None, traceback.format_exc()
            connection.send(reply)
