"""What reaches the driver, through Triton's own launcher and a stand-in for CUDA."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
import triton

import tiletune
from support.cli import ROOT, environment
from support.gemm import PATHS, operands

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")


def call_three_times(config, calls):
    """Returns how many of them went Triton's ordinary way."""
    from tiletune.kernels.gemm.launch.plan import Plan

    with mock.patch.object(Plan, "launch", autospec=True, side_effect=Plan.launch) as ordinary:
        for alpha, (a, b, offs, out) in zip((2.0, 3.0, 4.0), (*calls, calls[0]), strict=True):
            tiletune.grouped_gemm(a, b, offs, alpha=alpha, source=out, beta=alpha, out=out, config=config)
    return ordinary.call_count


def two_calls():
    return [(*operands([2, 1], 256, 128, "cpu"), torch.empty(3, 256).bfloat16()) for _ in range(2)]


def compare_with_tritons_own_launches(launches):
    scratch = torch.empty(1 << 20)
    torch.Tensor.new_empty = lambda self, size, dtype: scratch.view(dtype)[:size]
    torch.zeros = lambda size, dtype, device: scratch.view(dtype)[-32:]
    for config in (PATHS["pointers"], PATHS["split"], PATHS["lockstep-split"], {"schedule": "rowwise"}):
        calls = two_calls()
        assert call_three_times(config, calls) == 1
        with mock.patch.object(triton.knobs.runtime, "launch_enter_hook", lambda _: None):
            assert call_three_times(config, calls) == 3
        assert launches[:3] == launches[3:] and launches[0] != launches[1] != launches[2], config
        launches.clear()


def launch_on_an_unseen_release(launches):
    triton.__version__ = "3.99.0"
    for path in ("split", "dealt"):
        assert call_three_times(PATHS[path], two_calls()) == 3
        assert len(launches) == 3 and launches[0] != launches[1] != launches[2]
        assembly = launches[0].cubin.with_name("grouped_kernel.ptx").read_text()
        assert "prefetch.global.L2" in assembly and "prefetch.tensormap" not in assembly
        launches.clear()
    assert "tiletune.kernels.gemm.device.specialised" not in sys.modules


def with_a_stand_in(check, folder):
    env = environment(TRITON_INTERPRET=None, TRITON_CACHE_DIR=str(folder))
    env["PYTHONPATH"] += f":{ROOT / 'tests'}"
    command = [sys.executable, __file__, check.__name__, folder]
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr


def test_a_repeated_call_sends_the_driver_the_same_bytes_as_triton_would(tmp_path):
    with_a_stand_in(compare_with_tritons_own_launches, tmp_path)


def test_an_unseen_release_gets_no_relaunch_no_gluon_and_no_prefetch_of_descriptors(tmp_path):
    with_a_stand_in(launch_on_an_unseen_release, tmp_path)


if __name__ == "__main__":
    from support.driver import record_launches

    globals()[sys.argv[1]](record_launches(sys.argv[2]))
