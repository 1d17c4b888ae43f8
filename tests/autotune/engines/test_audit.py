from types import SimpleNamespace

import pytest

from support.made_up_workers import MadeUpWorkers
from tiletune.autotune.engines.audit import audit
from tiletune.autotune.engines.counts import layer_of
from tiletune.autotune.engines.engine import LoadedFiles, engine_named
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Device, Status, Timing, Trial
from tiletune.autotune.values.work import Race

ENGINE, H100 = engine_named("vllm"), Device("NVIDIA H100", "sm_90", 132)
DEFAULT, ENTRY = Config(BLOCK_SIZE_M=16), Config(BLOCK_SIZE_M=64)


class Card(MadeUpWorkers):
    """The default takes 100 µs, and the entry each of `latencies_us` in turn."""

    def __init__(self, latencies_us):
        kernel = SimpleNamespace(schema=ENGINE.schema, version="1", key=True, inputs=lambda *_, **__: ())
        super().__init__(kernel, None)
        self.device, self.devices, self.latencies_us = H100, [H100], iter(latencies_us)

    def complete(self, *_):
        return DEFAULT

    def trial(self, inputs, config, timeout_s, best_us=None):
        return Trial(config, Status.OK, latency_us=1.0)

    def race(self, *_, **__):
        return Race({DEFAULT: Timing(100.0), ENTRY: Timing(next(self.latencies_us))})


@pytest.mark.parametrize(
    ("latencies_us", "verdict"), [([101.5], "ok"), ([104, 100], "ok"), ([104, 103], "slower")]
)
def test_an_entry_is_slower_where_it_loses_twice_by_more_than_noise(tmp_path, latencies_us, verdict):
    layer = layer_of(ENGINE.schema.parse({"experts": 8, "width": 64, "hidden": 64, "top_k": 2, "tokens": 1}))
    loaded = {H100: LoadedFiles(("file.json",), {8: ENTRY}, {})}
    with Store.open(tmp_path / "results.db") as store:
        (entry,) = audit(store, Card(latencies_us), ENGINE, layer, loaded, None, None)
    assert (entry.verdict, entry.latency_us, entry.default_us) == (verdict, latencies_us[-1], 100)
