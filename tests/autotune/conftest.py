import pytest

from support.tuning import Desk
from tiletune.autotune.workers.pool import WorkerPool


@pytest.fixture(scope="session")
def pool():
    with WorkerPool() as pool:
        yield pool


@pytest.fixture
def desk(pool, tmp_path):
    return Desk(pool, tmp_path)
