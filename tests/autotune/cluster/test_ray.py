import json
import subprocess

import pytest

from support import ray_cluster
from support.cli import COMMAND, environment
from tiletune.autotune.store.store import Store

pytest.importorskip("ray")
pytestmark = pytest.mark.skipif(
    not ray_cluster.can_isolate(), reason="needs `ip`, and permission to make namespaces with `unshare`"
)


def test_every_shape_ends_with_its_winner_though_a_node_is_killed_in_the_middle(tmp_path):
    seen = ray_cluster.isolated(ray_cluster.lose_a_node, tmp_path)
    sweep, unshared = seen["sweep"], seen["unshared"]
    assert sweep["status"] == 0 and "no GPU" in sweep["errors"], sweep["errors"]
    results = json.loads(sweep["out"])["results"]
    assert [r["best"]["tuned_shape"]["n"] for r in results] == list(ray_cluster.SIZES)

    work = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    cut_short = {int(n) for node, _, n in work if node == "doomed"}
    assert cut_short == {r["shape"]["n"] for r in results if r["reused"]} != set(), "stored trials are kept"
    assert len({pool for node, pool, _ in work if node == "lasting"}) == 1, "a node keeps its pool"

    with Store.open(tmp_path / "results.db") as store:
        assert [len(evidence.winners) for evidence in store.evidence()] == [1] * len(results)
        assert not [stored for stored in store.trials().items if not stored.trial.ok]
        assert store.kernels()["scale"].schema.target == f"{tmp_path}/code/my.py:scale"

    assert unshared["status"] == 2 and "give --db a PostgreSQL URL" in unshared["errors"], unshared["errors"]


def test_an_address_where_no_cluster_listens_is_refused(tmp_path):
    words = "tune", "fast_divmod", "n=8", "--ray", ray_cluster.ADDRESS, "--db", tmp_path / "results.db"
    done = subprocess.run(
        [*ray_cluster.ISOLATE, *COMMAND, *words], env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 2 and "cannot join the Ray cluster" in done.stderr, done.stderr
