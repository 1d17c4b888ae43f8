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

def adder(value):
    VALUE = tl.constexpr(value)

    @triton.jit
    def step(x):
        return 2 * x + VALUE

    return step

def make(outer, inner):
    @triton.jit
    def made(out):
        tl.store(out, outer(inner(1)))

    return made

small, large = adder(1), adder(100)
one_way, other_way = make(small, large), make(large, small)

@triton.jit
def edited(x):
    return x + 1

@triton.jit
def patched(out):
    tl.store(out, edited(1))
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
    mine.edited._unsafe_update_src(mine.edited.src.replace("+ 1", "+ 7"))  # nor sees
    kernels, out = (mine.second, mine.one_way, mine.other_way, mine.patched), torch.zeros(1)
    compiler.apply(compile_all, [pending_compiles(lambda: [kernel[(1,)](out) for kernel in kernels])])
triton.knobs.compilation.listener = lambda cache_hit, **_: print(cache_hit)
for kernel, value in zip(kernels, (4, 205, 106, 8)):
    assert f"constant {value:e}" in kernel[(1,)](out).asm["ttir"]
"""


def test_what_another_process_compiled_is_found_and_is_the_same_code(tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS)
    (tmp_path / "program.py").write_text(PROGRAM)
    env = environment(TRITON_INTERPRET=None, TRITON_CACHE_DIR=tmp_path / "cache")
    env["PYTHONPATH"] += f":{ROOT / 'tests'}"
    hits = subprocess.check_output([sys.executable, tmp_path / "program.py"], env=env, text=True)
    assert hits.split() == ["True", "True", "True", "False"]


UNSEEN = """
import torch, triton, triton.runtime.interpreter as interpreter
triton.__version__, dot = "3.99.0", interpreter.InterpreterBuilder.create_dot
from tiletune.autotune.measure import measurer, preparer
from tiletune.autotune.measure.compiling import pending_compiles
import mine, sys

out = torch.zeros(1)
assert pending_compiles(lambda: mine.first[(1,)](out)) == [] and out == 0
assert "tiletune.autotune.measure.compile_jobs" not in sys.modules
assert interpreter.InterpreterBuilder.create_dot is dot
mine.first[(1,)](out)
assert out == 3
"""


def test_a_release_that_was_not_tested_is_left_as_it_is(tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS)
    (tmp_path / "program.py").write_text(UNSEEN)
    subprocess.run(
        [sys.executable, tmp_path / "program.py"], env=environment(TRITON_INTERPRET="1"), check=True
    )
