import pytest

from support.databases import database_url, store  # noqa: F401
from support.made_up import GPU, NEW, OLD, SCHEMA, failed, passed, study
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.records import Limits, Timing, Workload


@pytest.fixture
def source(tmp_path):
    """An empty database to export from."""
    with Store.open(tmp_path / "source.db") as opened:
        yield opened


@pytest.fixture
def tuned(source):
    """Three winners on two shapes, one withdrawal, and a trial of each status."""
    source.save_kernel(SCHEMA, "v1")
    source.note_device(GPU, OLD)
    source.record_limits(GPU, Limits(3e12, 7e14, 4.1))
    source.open_study(study(), Workload("up", 2e9, 1e6))
    failures = [failed(n, status) for n, status in enumerate(["wrong", "unfit", "crashed", "timeout"])]
    source.record(study(), [*failures, passed(64, 12.5, "screen"), passed(64, 12.0), passed(128, 11.0)])
    source.record_baselines(study(), {"default": Timing(12.0), "torch": Timing(20.0, 0.03)})
    source.finish_search(study(), "search")
    source.record(study(environment=NEW), [passed(256, 9.0)])
    source.record(study(2000, ms=(167, 183)), [passed(64)])
    return source
