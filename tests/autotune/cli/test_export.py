"""`tiletune export` and `tiletune import`."""

import pytest

from support.cli import tiletune, tiletune_json
from support.made_up import SCHEMA, failed, passed, study
from tiletune.autotune.store.store import Store


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a.db, and all.json exported from it."""
    folder = tmp_path_factory.mktemp("export")
    with Store.open(folder / "a.db") as store:
        store.save_kernel(SCHEMA, "v1")
        store.record(study(1), [passed(64), failed(128)])
        store.record(study(2), [passed(256)])
    tiletune("export", "all.json", "--all", "--db", "a.db", cwd=folder)
    return folder


def test_results_go_to_another_database_and_come_out_the_same(folder, tmp_path):
    db = tmp_path / "b.db"
    assert tiletune_json("import", folder / "all.json", "--db", db) == {"trials": 3, "winners": 2, "known": 0}
    assert tiletune_json("import", folder / "all.json", "--db", db) == {"trials": 0, "winners": 0, "known": 3}
    assert tiletune("export", "-", "--all", "--db", db).stdout == (folder / "all.json").read_text()


def test_an_export_is_read_like_a_database_and_never_written_to(folder, tmp_path):
    env = {"TILETUNE_DB": folder / "all.json"}
    before = (folder / "all.json").read_bytes()
    assert tiletune_json("best", "scale", "n=2", "--device", "Test GPU", **env)["config"]["block"] == 256
    tiletune("export", tmp_path / "a.csv", "scale", "n=2", **env)
    assert (tmp_path / "a.csv").read_text().splitlines()[1].startswith("scale,Test GPU,,2,bf16,256,")
    assert "read-only" in tiletune("import", folder / "all.json", status=2, **env).stderr
    assert (folder / "all.json").read_bytes() == before


def test_a_file_damaged_near_its_end_is_refused_before_anything_is_stored(folder, tmp_path):
    (tmp_path / "bad.json").write_text(
        (folder / "all.json").read_text().replace('"block": 256', '"block": 25')
    )
    assert "damaged" in tiletune("import", "bad.json", "--db", "b.db", cwd=tmp_path, status=2).stderr
    assert not (tmp_path / "b.db").exists()


def test_an_export_of_one_shape_lends_its_winner_to_none_that_it_is_wrong_on(tmp_path):
    with Store.open(tmp_path / "a.db") as store:
        store.save_kernel(SCHEMA, "v1")
        store.record(study(10), [passed(128)])
        store.record(study(11), [passed(64), failed(128)])
        store.record(study(5000), [passed(256)])
    assert tiletune_json("export", "one.json", "scale", "n=10", "--db", "a.db", cwd=tmp_path)["winners"] == 2
    answer = tiletune_json("best", "scale", "n=11", "--device", "Test GPU", "--db", "one.json", cwd=tmp_path)
    assert answer["config"]["block"] == 64


def test_an_empty_export_does_not_replace_a_file(tmp_path):
    (tmp_path / "kept.json").write_text("kept")
    tiletune("export", "kept.json", "--db", "slip.db", cwd=tmp_path, status=1)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"kept.json": "kept"}
