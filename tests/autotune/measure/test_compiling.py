import subprocess
import sys

from support.cli import ROOT, environment

KERNELS = """
import triton, triton.language as tl

STEP = tl.constexpr(2)

@triton.jit
def helper(x):
    return x + STEP

@triton.jit
def first(out):
    tl.store(out, helper(1))

@triton.jit
def second(out):
    tl.store(out, helper(2))

def make(value):
    VALUE = tl.constexpr(value)

    @triton.jit
    def made(out):
        tl.store(out, helper(VALUE))

    return made

three, four = make(3), make(4)
"""
PROGRAM = """
import multiprocessing, torch, triton
from support import absent_gpu
from tiletune.autotune.measure.compiling import compile_job, pending_compiles

def compile_all(jobs):
    import mine
    for job in jobs:
        compile_job(job)

absent_gpu.install()
with multiprocessing.get_context("fork").Pool(1) as compiler:
    import mine
    mine.first.cache_key  # which the compiler never asks for
    kernels, out = (mine.second, mine.four, mine.three), torch.zeros(1)
    compiler.apply(compile_all, [pending_compiles(lambda: [kernel[(1,)](out) for kernel in kernels])])
triton.knobs.compilation.listener = lambda cache_hit, **_: print(cache_hit)
for kernel, value in zip(kernels, (4, 6, 5)):
    assert f"constant {value}.0" in kernel[(1,)](out).asm["ttir"]
"""


def test_what_another_process_compiled_is_found_whichever_kernel_was_used_first(tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS)
    (tmp_path / "program.py").write_text(PROGRAM)
    env = environment(TRITON_INTERPRET=None, TRITON_CACHE_DIR=tmp_path / "cache")
    env["PYTHONPATH"] += f":{ROOT / 'tests'}"
    hits = subprocess.check_output([sys.executable, tmp_path / "program.py"], env=env, text=True)
    assert hits.split() == ["True"] * 3
