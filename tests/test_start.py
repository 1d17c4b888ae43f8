"""The command line and the service start and work. CI runs this on the lowest versions allowed, too."""

import pytest

from support.cli import tiletune, tiletune_json
from support.servers import Service
from tiletune.autotune.cli.app import COMMANDS


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_is_printed(command):
    assert "Usage" in tiletune(*command.split(), "--help").stdout


def test_a_winner_is_tuned_exported_served_and_shown(tmp_path):
    db, export = tmp_path / "results.db", tmp_path / "winners.json"
    (result,) = tiletune_json("tune", "fill_random", "n=64", "--budget", 2, "--db", db)["results"]
    tiletune("export", export, "--db", db)
    assert tiletune_json("best", "fill_random", "n=64", "--db", export)["config"] == result["best"]["config"]
    with Service(db, "--no-worker") as service:
        assert service.get("/v1/best/fill_random?n=64").json()["config"] == result["best"]["config"]
        assert service.run(service.start(kind="validate"), when=lambda run: True)["state"] == "queued"
        (row,) = service.get("/v1/stats/shapes").json()["items"]
        pages = ["/", "/shapes?kernel=fill_random", f"/shapes/{row['shape_key']}", "/runs", "/runs/2"]
        for path in [*pages, "/docs", "/openapi.json", "/metrics", "/v1/winners", "/v1/trials"]:
            assert service.get(path).status_code == 200, path
