"""Real Triton kernels with a `fault` knob, each value of which is one way to be wrong, or oddly right."""

import os
import time

import torch
import triton
import triton.language as tl

import tiletune

FAULTS = [
    *("none", "atomics", "prints"),
    *("slightly_off", "one_row", "dropped_k_tile", "half_precision", "activation_per_slice"),
    *("tail_unwritten", "nothing_written", "past_the_end", "before_the_start", "input_changed"),
    *("compile_error", "abort", "illegal_access", "hang"),
]
GPU_FAULTS = ["tf32", "shared_memory", "compiler_hang"]


class _Mishap:
    """A class, since Triton lets a kernel reach no plain Python function."""

    def __init__(self, fault):
        if fault == "abort":
            os.write(2, b"LLVM ERROR: cannot select\n")
            os.abort()
        if fault == "compiler_hang":
            time.sleep(600)


@triton.constexpr_function
def _while_compiling(fault):
    _Mishap(fault)
    return 0


@triton.jit
def _matmul(a, b, out, m, k, N: tl.constexpr, SPLIT: tl.constexpr, FAULT: tl.constexpr):
    rows = tl.program_id(0) * 16 + tl.arange(0, 16) + _while_compiling(FAULT)
    columns, inside = tl.arange(0, N), rows[:, None] < m
    tiles = k // 16 // SPLIT
    first = tl.program_id(1) * tiles
    if FAULT == "dropped_k_tile":
        tiles -= 1
    acc = tl.zeros((16, N), tl.float32)
    for tile in range(first, first + tiles):
        ks = tile * 16 + tl.arange(0, 16)
        x = tl.load(a + rows[:, None] * k + ks[None, :], inside, other=0.0)
        w = tl.load(b + ks[:, None] * N + columns[None, :])
        if FAULT == "half_precision":
            x = x.to(tl.float16).to(tl.float32)
        if FAULT == "tf32":
            acc += tl.dot(x, w, input_precision="tf32")
        else:
            acc += tl.dot(x, w, input_precision="ieee")
    if FAULT != "atomics":
        acc = tl.maximum(acc, 0.0)
    if FAULT == "slightly_off":
        acc *= 1.0001
    if FAULT == "one_row":
        acc = tl.where(rows[:, None] == 17, acc * 1.01, acc)
    if FAULT == "compile_error":
        acc += tl.sum(tl.arange(0, 3))
    places = out + rows[:, None] * N + columns[None, :]
    if SPLIT > 1:
        tl.atomic_add(places, acc, inside)
    elif FAULT == "past_the_end":
        tl.store(places, acc)
    elif FAULT != "nothing_written":
        tl.store(places, acc, inside)


@triton.jit
def _afterwards(a, out, offset, FAULT: tl.constexpr):
    if FAULT == "prints":
        tl.device_print("from the kernel", offset)
    if FAULT == "input_changed":
        tl.store(a + 5, 7.0)
    if FAULT == "before_the_start":
        tl.store(a - 1, 7.0)
    if FAULT == "illegal_access":
        tl.store(out + offset, 7.0)
    if FAULT == "hang":
        while tl.load(out, volatile=True) >= 0:
            tl.store(out + 1, 0.0)


@triton.jit
def _deep_pipeline(a, out, steps):
    """Two 32 KiB tiles for each stage."""
    tile = tl.arange(0, 64)[:, None] * 256 + tl.arange(0, 256)[None, :]
    acc = tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        acc = tl.dot(tl.load(a + step * 16384 + tile), tl.load(a + step * 256 + tile).T, acc)
    tl.store(out, tl.sum(acc))


@tiletune.tunable(
    space={"fault": FAULTS + GPU_FAULTS},
    inputs=lambda device, m, k: (torch.randn(m, k, device=device), torch.randn(k, 32, device=device)),
    reference=lambda a, b: torch.relu(a @ b),
)
def relu_mm(a, b, *, fault):
    (m, k), n = a.shape, b.shape[1]
    split = 2 if fault in ("atomics", "activation_per_slice") else 1
    out = a.new_zeros(m, n) if split > 1 else a.new_empty(m, n)
    blocks = m // 16 if fault == "tail_unwritten" else triton.cdiv(m, 16)
    _matmul[blocks, split](a, b, out, m, k, n, split, fault)
    if fault == "prints":
        print("from the launcher", flush=True)
    if fault in ("prints", "input_changed", "before_the_start", "illegal_access", "hang"):
        _afterwards[(1,)](a, out, 1 << 42, fault, num_warps=1)
    if fault == "shared_memory":
        _deep_pipeline[(1,)](a.new_zeros(1 << 16, dtype=torch.float16), out, 2, num_stages=10)
    return out.relu_() if fault == "atomics" else out


@triton.jit
def _add_one(x, n, FAULT: tl.constexpr):
    places = tl.program_id(0) * 256 + tl.arange(0, 256)
    if FAULT == "atomics":
        tl.atomic_add(x + places, 1.0, places < n)
    elif FAULT == "past_the_end":
        tl.store(x + places, tl.load(x + places) + 1)
    elif FAULT != "nothing_written":
        tl.store(x + places, tl.load(x + places, places < n) + 1, places < n)


def _add_one_(x, *, fault):
    _add_one[(triton.cdiv(x.numel(), 256),)](x, x.numel(), fault)


def _in_place(name, **changes):
    options = {
        "space": {"fault": ["none", "atomics", "nothing_written", "past_the_end"]},
        "inputs": lambda device, n: (torch.randn(n, device=device),),
        "reference": lambda x: x.add_(1),
    }
    return tiletune.tunable(name=name, **options | changes)(_add_one_)


add_one_ = _in_place("add_one_")
raising_reference = _in_place("raising_reference", reference=lambda x: x.no_such_method())
raising_inputs = _in_place("raising_inputs", inputs=lambda device, n: (torch.randn(n // 0),))
aborting_reference = _in_place("aborting_reference", reference=lambda x: os.abort())
