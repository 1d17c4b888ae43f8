import json

import pytest

from support.cli import tiletune, tiletune_json
from support.winners import H100, SIMULATOR, crown, exported
from tiletune.autotune.lookup.targets import stored_name
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.schema import Schema


def declared(name, target):
    return Schema(name, (Field("n"),), {"block": (16, 64)}, ("n",), target)


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (tmp_path / "my.py").write_text("raise SystemExit('best must not import this')")
    schema = declared("double", f"{tmp_path / 'my.py'}:scale")
    with Store.open(tmp_path / "results.db") as store:
        crown(store, schema, {"n": 100}, {"block": 16}, device=SIMULATOR)
        crown(store, schema, {"n": 5000}, {"block": 64}, device=H100)
        (tmp_path / "winners.json").write_text(json.dumps(exported(store)))
    return tmp_path / "results.db"


def test_it_answers_for_this_machine_without_torch_triton_or_the_users_file(db):
    done = tiletune("best", "my.py:scale", "n=200", "--db", db, cwd=db.parent, PYTHONPROFILEIMPORTTIME=1)
    assert all(text in done.stdout for text in ("block=16", "nearest, at distance 1.00", "simulated"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "sqlalchemy" in imported and not imported & {"torch", "triton"}


def test_it_answers_from_an_export_for_the_device_and_triton_named(db):
    words = "best", "double", "n=5000", "--device", H100.name, "--triton", "3.8.0"
    answer = tiletune_json(*words, TILETUNE_DB=db.parent / "winners.json")
    assert (answer["config"], answer["match"], answer["stale"]) == ({"block": 64}, "exact", True)


def test_with_no_answer_it_says_what_to_run_and_which_devices_have_records(db):
    done = tiletune("best", "double", "n=5000", "--db", db, "--json", status=1)
    assert "tiletune tune double n=5000" in done.stderr and H100.name in done.stderr
    assert json.loads(done.stdout) is None


def test_a_short_device_name_is_answered_with_the_full_one_of_the_shipped_winners(db):
    words = ["best", "grouped_gemm", "groups=2", "m=398", "n=768", "k=4096", "--device", "H100"]
    assert f"records on {H100.name}" in tiletune(*words, "--db", db, status=1).stderr


def test_it_recommends_no_command_for_a_kernel_that_has_no_file(db):
    done = tiletune("best", "double", "n=5000", "--db", db.parent / "winners.json", status=1)
    assert "tiletune tune" not in done.stderr and "file.py:name" in done.stderr


def test_it_creates_no_database(tmp_path):
    tiletune("best", "fast_divmod", "n=5", "--device", "none such", status=1, XDG_DATA_HOME=tmp_path)
    tiletune("best", "package.module:never_tuned", "n=5", "--db", tmp_path / "new.db", status=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("doubel n=1", "did you mean 'double'"),
        ("double n=-1", "n cannot be negative"),
        ("double n=1 --triton v3.6", "a version such as 3.6 or 3.6.0, not 'v3.6'"),
        ("absent.py:kernel n=1", "there is no file absent.py"),
        ("double n=1 --db my.py", "not a database"),
    ],
)
def test_bad_input_is_named(db, words, cause):
    assert cause in tiletune("best", *words.split(), status=2, cwd=db.parent, TILETUNE_DB=db).stderr


def test_a_kernel_is_found_by_its_file_or_its_module_whichever_was_stored():
    schemas = [declared("a", "/code/a.py:run"), declared("b", "pkg.b:run"), declared("moved", "")]
    asked = ["/code/a.py:run", "a:run", "/src/pkg/b.py:run", "pkg.b:run", "c.py:moved", "/else/a.py:run"]
    names = [stored_name(reference, {s.name: s for s in schemas}) for reference in asked]
    assert names == ["a", "a", "b", "b", "moved", None]
