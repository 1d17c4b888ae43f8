import subprocess
import sys
from unittest import mock

import pytest
import torch

import tiletune
from support.cli import ROOT, environment
from support.gemm import PATHS, operands


def compare_with_tritons_own_launches(folder):
    import triton

    from support.driver import record_launches
    from tiletune.kernels.gemm.launcher import Launch

    launches = record_launches(folder)
    scratch = torch.empty(1 << 20)
    torch.Tensor.new_empty = lambda self, size, dtype: scratch.view(dtype)[:size]
    torch.zeros = lambda size, dtype, device: scratch.view(dtype)[-32:]
    for config in (PATHS["pointers"], PATHS["split"], PATHS["lockstep-split"], {"schedule": "rowwise"}):
        calls = [(*operands([2, 1], 256, 128, "cpu"), torch.empty(3, 256).bfloat16()) for _ in range(2)]
        with mock.patch.object(
            Launch, "_launch_first", autospec=True, side_effect=Launch._launch_first
        ) as slow:
            for hook in (None, lambda _: None):
                triton.knobs.runtime.launch_enter_hook = hook
                for alpha, (a, b, offs, out) in zip((2.0, 3.0, 4.0), (*calls, calls[0]), strict=True):
                    tiletune.grouped_gemm(a, b, offs, alpha=alpha, out=out, config=config)
        assert slow.call_count == 4
        assert launches[:3] == launches[3:] and launches[0] != launches[1] != launches[2], config
        launches.clear()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")
def test_a_repeated_call_sends_the_driver_the_same_bytes_as_triton_would(tmp_path):
    env = environment(TRITON_INTERPRET=None, TRITON_CACHE_DIR=str(tmp_path))
    env["PYTHONPATH"] += f":{ROOT / 'tests'}"
    done = subprocess.run([sys.executable, __file__, tmp_path], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    compare_with_tritons_own_launches(sys.argv[1])
