import pytest

from support.cli import tiletune, tiletune_json
from support.made_up import SCHEMA, failed, passed, study
from tiletune.autotune.store.store import Store


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    path = tmp_path_factory.mktemp("trials") / "a.db"
    with Store.open(path) as store:
        store.save_kernel(SCHEMA, "v1")
        store.record(study(1), [passed(64, 12.5), failed(128, "wrong", detail="row 3 [bold]differs\x1b")])
        store.record(study(2, dtype="f32"), [passed(256), failed(64, "unfit"), passed(128)])
    return path


def blocks(*args):
    return [item["config"]["block"] for item in tiletune_json("trials", *args)["items"]]


def test_the_table_gives_each_failures_reason_as_plain_text(db):
    lines = tiletune("trials", "scale", "n=1", "--db", db).stdout.splitlines()
    assert lines[0].startswith("scale n=1 on Test GPU")
    assert lines[-2].split()[:5] == ["64", "4", "final", "ok", "12.50"]
    assert lines[-1].rstrip().endswith("row 3 [bold]differs?")


def test_json_has_the_keys_that_scripts_rely_on(db):
    [item] = tiletune_json("trials", "scale", "--status", "unfit", TILETUNE_DB=db)["items"]
    expected = {"status": "unfit", "latency_us": None, "error": None, "detail": "it failed"}
    assert expected.items() <= item.items()


def test_a_kernel_is_found_by_its_file_and_some_fields_filter(db):
    assert blocks("/home/someone/my.py:scale_rows", "dtype=float32", "--limit", 2, "--db", db) == [64, 128]


def test_nothing_stored_is_status_1_and_creates_no_database(db, tmp_path):
    assert tiletune_json("trials", "scale", "n=3", "--db", db, status=1) == {"items": []}
    tiletune("trials", "json:loads", "--db", tmp_path / "a.db", status=1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["scael"], "did you mean 'scale'"),
        (["scale", "dtyp=f32"], "did you mean 'dtype'"),
        (["no.py:f"], "no file"),
    ],
)
def test_bad_input_is_status_2_with_its_cause(db, words, cause):
    assert cause in tiletune("trials", *words, "--db", db, status=2).stderr
