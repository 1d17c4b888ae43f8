"""Only what a kernel can write is copied. That is read from its compiled IR, so these tests compile."""

import json
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

import tiletune
from support.cli import ROOT, environment
from support.dropin import winner

PROGRAM = """
import json, pathlib, warnings
import torch, triton, triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor
import tiletune
from support import absent_gpu
from tiletune.autotune.dropin.access import compiled_access

absent_gpu.install()
FLOATS = tl.constexpr(tl.pointer_type(tl.float32))

@triton.jit
def plain(a, b, c, n):
    tl.store(c + tl.load(b).to(tl.int32), tl.load(a + tl.arange(0, 8)).sum())

@triton.jit
def atomic(a, b, c, n):
    tl.atomic_add(b, tl.load(a))

@triton.jit
def chosen(a, b, c, n):
    to = b
    if n > 3:
        tl.debug_barrier()
        to = c
    tl.store(to, tl.load(a))

@triton.jit
def swapped_in_loops(a, b, c, n):
    for _ in range(n):
        tl.store(b, tl.load(a))
        a, b, c = a + 1, c, b
    while n < 9:
        n += tl.load(a).to(tl.int32)
        a += 1

@triton.jit(noinline=True)
def put(to, value):
    tl.store(to, value)

@triton.jit
def called(a, b, c, n):
    put(c, tl.load(a))

@triton.jit
def by_address(a, b, c, n):
    tl.store((c.to(tl.int64) + n).to(FLOATS), tl.load(a))

@triton.jit
def by_assembly(a, b, c, n):
    code: tl.constexpr = "st.global.f32 [$1], $2; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r,l,f", [b.to(tl.int64), tl.load(a)], tl.int32, False, 1)

@triton.jit
def in_tuple(pair):
    tl.store(pair[2], tl.load(pair[0]))

@triton.jit
def described(source, target):
    target.store([0, 0], source.load([0, 0]))

x = torch.zeros(16, 16)
alike = plain, atomic, chosen, swapped_in_loops, called, by_address, by_assembly
calls = dict.fromkeys(alike, (x, x, x, 5))
calls |= {in_tuple: ((x, 7, x),), described: [TensorDescriptor.from_tensor(x, [16, 16])] * 2}
seen = {k.__name__: sorted(compiled_access(k.warmup(*args, grid=(1,))).written) for k, args in calls.items()}

def peak_kib():
    return int(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

configs = [triton.Config({}, num_warps=warps) for warps in (1, 2)]
kernel = tiletune.triton_autotune(configs, ["n"])(plain)
kernel[(1,)](x, x, x.clone(), 5)
before_kib = peak_kib()
kernel[(1,)](torch.empty(1 << 27), x, x.clone(), 6)  # its pages are not in memory until they are copied
seen["grown_mib"] = (peak_kib() - before_kib) / 1024

@triton.jit
def by_table(table, n):
    tl.store(tl.load(table).to(FLOATS), 1.0)

with warnings.catch_warnings(record=True) as caught:
    tiletune.triton_autotune(configs, ["n"])(by_table)[(1,)](torch.tensor([1 << 33]), 5)
seen["warnings"] = [str(warning.message) for warning in caught]
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    (folder / "program.py").write_text(PROGRAM)
    env = environment(TRITON_INTERPRET=None, TRITON_CACHE_DIR=folder / "cache", TILETUNE_DB=folder / "a.db")
    env["PYTHONPATH"] += f":{ROOT / 'tests'}"
    return json.loads(subprocess.check_output([sys.executable, folder / "program.py"], env=env))


@pytest.mark.parametrize(
    ("kernel", "written"),
    [
        ("plain", ["c"]),
        ("atomic", ["b"]),
        ("chosen", ["b", "c"]),
        ("swapped_in_loops", ["b", "c"]),
        ("called", ["c"]),
        ("by_address", ["c"]),
        ("by_assembly", ["b"]),
        ("in_tuple", ["pair[2]"]),
        ("described", ["target"]),
    ],
)
def test_a_write_is_traced_to_its_argument(kernel, written, seen):
    assert seen[kernel] == written


def test_an_input_of_512_mib_is_not_copied(seen):
    assert seen["grown_mib"] < 128


def test_a_kernel_whose_writes_cannot_be_undone_is_not_tuned(seen):
    (warning,) = seen["warnings"]
    assert "is neither tuned nor checked: it writes to an address that is in no tensor" in warning


@triton.jit
def gather(cache, rows, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(cache + tl.load(rows + at)))


@pytest.mark.gpu
def test_a_read_only_cache_costs_no_copy(device, db):
    cache = torch.ones(1 << 30, dtype=torch.float16, device=device)
    rows = torch.arange(1024, device=device) << 20
    out = torch.zeros(1024, dtype=torch.float16, device=device)
    configs = [triton.Config({"BLOCK": block}) for block in (128, 256, 512)]
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    tiletune.triton_autotune(configs, ["n"])(gather)[lambda meta: (1024 // meta["BLOCK"],)](
        cache, rows, out, 1024
    )
    # The timer's buffer for evicting L2 is a few hundred MiB.
    assert torch.cuda.max_memory_allocated() - held < cache.nbytes / 2
    assert torch.equal(out, torch.ones_like(out))
    assert winner(db).check == "majority"
