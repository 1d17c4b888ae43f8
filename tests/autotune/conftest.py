import pytest

from support.tuning import Desk
from tiletune.autotune.workers.rig import Rig


@pytest.fixture(scope="session")
def rig():
    with Rig() as rig:
        yield rig


@pytest.fixture
def desk(rig, tmp_path):
    return Desk(rig, tmp_path)
