"""`tiletune runs`"""

from support.cli import tiletune, tiletune_json
from tiletune.autotune.runs.request import RunRequest
from tiletune.autotune.store.store import Store


def test_listing_makes_no_database(tmp_path):
    assert tiletune_json("runs", "--db", tmp_path / "db") == {"items": []}
    assert not list(tmp_path.iterdir())


def test_a_queued_run_is_listed_with_what_it_waits_for_and_can_be_cancelled(tmp_path):
    with Store.open(tmp_path / "db") as store:
        run = store.queue.submit(RunRequest("validate").to_json(), None, 1)
    assert "no worker is running" in tiletune("runs", "--db", store.url).stdout
    assert tiletune_json("runs", run, "--cancel", "--db", store.url)["state"] == "cancelled"
    assert "no run 9" in tiletune("runs", 9, "--cancel", "--db", store.url, status=2).stderr
