import pytest

# The configurations by speed. The fastest is wrong on the second seed alone.
KERNEL = """
import time

import torch

import tiletune


@tiletune.tunable(
    space={"ms": [0, 100, 400]},
    default={"ms": 400},
    inputs=lambda device, n: (torch.randn(n, device=device), torch.initial_seed()),
    reference=lambda x, seed: x * 2,
)
def double(x, seed, *, ms):
    if x.is_cuda:
        torch.cuda._sleep(1000 * ms)
    else:
        time.sleep(ms / 1000)
    return x * (3 if seed and not ms else 2)
"""


@pytest.mark.parametrize("has_incumbent", [False, True])
def test_the_runner_up_wins_where_the_leader_fails_the_second_seed(desk, has_incumbent):
    desk.file.write_text(KERNEL)
    tune = "tune", f"{desk.file}:double", "n=8", "--strategy", "exhaustive"
    if has_incumbent:
        assert desk.result(*tune, "--set", "ms=400")["best"]["config"] == {"ms": 400}
    assert desk.result(*tune)["best"]["config"] == {"ms": 100}
    of_leader = {t["phase"]: t["status"] for t in desk.trials("double") if t["config"] == {"ms": 0}}
    assert of_leader == {"screen": "ok", "final": "wrong"}
