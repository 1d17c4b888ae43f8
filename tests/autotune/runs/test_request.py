"""Which workers may take a run."""

import pytest

from tiletune.autotune.runs.request import RunRequest
from tiletune.autotune.values.runs import WorkerRecord

WORKER = WorkerRecord("host:1", ["H100"], "3.6.0+git1a2b", ["gemm", "scale"])


@pytest.mark.parametrize("asked", [{}, {"device": "H100"}, {"triton": "3.6"}, {"triton": "3.6.0"}])
def test_a_worker_takes_what_matches_it(asked):
    assert RunRequest("tune", "gemm", **asked).obstacle(WORKER) is None


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        (RunRequest("validate", device="A100"), "not A100"),
        (RunRequest("validate", triton="3.60"), "not 3.60"),
        (RunRequest("tune", "other"), "--load"),
    ],
)
def test_a_worker_that_does_not_match_says_why(asked, reason):
    assert reason in asked.obstacle(WORKER)


def test_a_validation_reaches_only_records_of_a_workers_own_devices_and_kernels():
    tuned = {("gemm", "H100"), ("scale", "H100"), ("other", "H100"), ("gemm", "A100")}
    assert RunRequest("validate").reach(WORKER, tuned) == 2
    assert RunRequest("validate", "scale").reach(WORKER, tuned) == 1
    assert RunRequest("validate", triton="3.8").reach(WORKER, tuned) == 0
