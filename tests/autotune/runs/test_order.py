"""Which workers may take a run."""

import pytest

from tiletune.autotune.runs.order import Order
from tiletune.autotune.store.leases import Worker

WORKER = Worker("host:1", ["H100"], "3.6.0+git1a2b", ["gemm", "scale"])


@pytest.mark.parametrize("asked", [{}, {"device": "H100"}, {"triton": "3.6"}, {"triton": "3.6.0"}])
def test_a_worker_takes_what_matches_it(asked):
    assert Order("tune", "gemm", **asked).obstacle(WORKER) is None


@pytest.mark.parametrize(
    ("order", "reason"),
    [
        (Order("validate", device="A100"), "not A100"),
        (Order("validate", triton="3.60"), "not 3.60"),
        (Order("tune", "other"), "--load"),
    ],
)
def test_a_worker_that_does_not_match_says_why(order, reason):
    assert reason in order.obstacle(WORKER)


def test_a_validation_reaches_only_records_of_a_workers_own_devices_and_kernels():
    tuned = {("gemm", "H100"), ("scale", "H100"), ("other", "H100"), ("gemm", "A100")}
    assert Order("validate").reach(WORKER, tuned) == 2
    assert Order("validate", "scale").reach(WORKER, tuned) == 1
    assert Order("validate", triton="3.8").reach(WORKER, tuned) == 0
