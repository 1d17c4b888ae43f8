"""Compiles what a real launcher would launch, for a GPU that is not there.

    def calls():                                  # at the top level of a test module
        tiletune.fast_divmod(torch.empty(1 << 20, dtype=torch.int32), 7)

    (kernel,) = cross_compile(calls, ["sm_90"])["sm_90"]

`calls` runs on CPU tensors in a process without TRITON_INTERPRET. Nothing is launched or written.
A script that has not set that variable can use `pretend` itself.
"""

import inspect
import multiprocessing
import pickle
import re
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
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
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "launches.pickle"
        program = "import sys; from support.cross_compile import _main; _main(*sys.argv[1:])"
        env = environment(TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
        env["PYTHONPATH"] += f":{ROOT / 'tests'}"
        command = [sys.executable, "-c", program, inspect.getfile(calls), calls.__name__, result, *targets]
        done = subprocess.run(command, capture_output=True, text=True, env=env)
        assert done.returncode == 0, done.stdout + done.stderr
        return pickle.loads(result.read_bytes())


def _launches(file, name, arch):
    launches = pretend(arch)
    runpy.run_path(file)[name]()
    return launches


def _main(file, name, result, *targets):
    import tiletune.kernels.common.checks  # noqa: F401  (torch and Triton load once, before the forks)

    # A process for each target, so that nothing remembered about one device is used for the next.
    launches = {}
    for arch in targets:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            launches[arch] = child.submit(_launches, file, name, arch).result()
    Path(result).write_bytes(pickle.dumps(launches))
