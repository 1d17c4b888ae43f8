"""What a schedule allows, what a plan keeps, and what holds without the repairs to the interpreter."""

import gc
import subprocess
import sys
import weakref

import pytest

import tiletune
from support.cli import environment
from support.gemm import PATHS, operands
from tiletune.kernels.gemm.launch.launcher import make_plan
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.schedules import Knobs, objection
from tiletune.kernels.gemm.schema import GROUPED


@pytest.mark.parametrize(
    ("knobs", "fields", "reason"),
    [
        ({"block_n": 4}, {}, "block_n must be a power of two from 16 to 256, not 4"),
        ({"schedule": "persistent", "block_k": 512}, {}, "block_k must be a power of two from 16 to 256"),
        ({"schedule": "specialised", "split_k": 2}, {}, "specialised needs split_k to be 1, not 2"),
        ({"schedule": "dealt", "num_stages": 1}, {}, "dealt needs num_stages to be from 2 to 16"),
        ({"schedule": "dealt", "block_m": 256, "block_n": 256}, {}, "one of the tiles 128×64,"),
        ({"schedule": "dealt", "block_m": 64}, {}, "one of the tiles"),
        ({"schedule": "lockstep"}, {"dtype": "f32"}, "needs 16-bit operands"),
        ({"schedule": "rowwise", "swap": True}, {}, "rowwise needs swap to be false, not true"),
        ({"schedule": "rowwise"}, {"m": 4}, "at most 3 rows"),
        ({"schedule": "rowwise"}, {"k": 60}, "a multiple of 16 bytes"),
    ],
)
def test_a_schedule_says_why_it_refuses(knobs, fields, reason):
    plain = {"groups": 2, "m": 3, "n": 64, "k": 64}
    assert reason in objection(knobs, GROUPED.parse(plain | fields))
    assert objection({"schedule": knobs.get("schedule", "tiled")}, GROUPED.parse(plain)) is None


def test_a_persistent_winner_that_loses_tma_runs_tiled_and_unsplit(device):
    knobs = Knobs(**PATHS["persistent-split"], num_warps=4, band=8)
    a, b, offs = operands([40, 9], 64, 129, device)
    plan = make_plan(Problem(a, b, offs, out=a.new_empty(49, 64)), knobs)
    assert (plan.arguments["V"].schedule, plan.arguments["split_k"]) == ("tiled", 1)


@pytest.mark.parametrize("path", ["split", "specialised"])
def test_a_kept_plan_keeps_no_tensor_alive(device, path):
    tensors = operands([40, 9], 64, 64, device)
    outs = [tiletune.grouped_gemm(*tensors, config=PATHS[path]) for _ in range(2)]
    kept = [weakref.ref(tensor) for tensor in (*tensors, *outs)]
    del tensors, outs
    gc.collect()
    assert [reference() is None for reference in kept] == [True] * 5


def test_an_unrepaired_interpreter_masks_the_source_and_the_slices():
    """On a release that was not tested, the interpreter runs as it is."""
    program = """
import torch, triton
if not triton.__version__.startswith(("3.6.", "3.7.")):  # whose loops fail with today's numpy
    triton.__version__ = "3.99.0"
import tiletune
a, b, source = (torch.randint(-2, 3, size).bfloat16() for size in ((20, 64), (64, 32), (20, 32)))
got = tiletune.gemm(a, b, source=source, beta=2.0, config={"split_k": 2, "block_k": 32})
assert torch.equal(got, a @ b + 2 * source)
assert torch.equal(tiletune.linear_combination(source, source, beta=2.0), 3 * source)
"""
    subprocess.run([sys.executable, "-c", program], env=environment(TRITON_INTERPRET="1"), check=True)
