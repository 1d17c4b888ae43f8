"""The one export that the ranks of a job share."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

from support.served import SCALE
from support.winners import crown
from tiletune.autotune.store.store import Store
from tiletune.service.api.winners import LatestExport


class SlowStore:
    """An export lasts until `finish` is set."""

    def __init__(self, store):
        self.store, self.exports = store, 0
        self.asked, self.began, self.finish = threading.Event(), threading.Event(), threading.Event()

    def revision(self):
        revision = self.store.revision()
        self.asked.set()
        return revision

    def snapshot(self, kernel, device):
        snapshot = self.store.snapshot(kernel, device)
        self.exports += 1
        self.began.set()
        assert self.finish.wait(60)
        return snapshot


def test_ranks_that_wait_while_a_sweep_writes_share_the_next_export(tmp_path):
    with Store.open(tmp_path / "results.db") as store, ThreadPoolExecutor(5) as ranks:
        slow, bodies = SlowStore(store), []
        export = LatestExport(slow)
        for n in range(1, 6):
            crown(store, SCALE, {"n": n}, {"block": 1})
            slow.asked.clear()
            bodies.append(ranks.submit(export.body, None, None))
            assert slow.asked.wait(60) and slow.began.wait(60)
        slow.finish.set()
        assert [len(json.loads(body.result())["studies"]) for body in bodies] == [1, 5, 5, 5, 5]
        assert slow.exports == 2
