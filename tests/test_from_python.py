"""`tiletune.tune`, `tiletune.testing.check` and the pytest plugin, as a user's project has them."""

import os
import re
import subprocess
import sys

import pytest

import tiletune
from support.cli import environment
from support.tuning import SCALE

SCRIPT = """
if __name__ == "__main__":
    x = torch.ones(3000, device="cuda" if torch.cuda.is_available() else "cpu")
    before = tiletune.explain(scale, x, 2.0).source
    scale(x, 2.0)
    first, second = tiletune.tune(scale, [{"n": 3000}, {"n": 100}], budget=2)
    after = tiletune.explain(scale, x, 2.0)
    assert (before, after.source, after.config) == ("default", "exact", first.best.config)
    assert (second.measured, second.study.shape) == (2, {"n": 100})
"""
TESTS = """
import pytest, tiletune
from my import scale

def test_all():
    tiletune.testing.check(scale, n=3000)

def test_one():
    tiletune.testing.check(scale, n=3000, configs=[{"block": 2048}])

def test_one_that_cannot_run():
    tiletune.testing.check(scale, n=3000, configs=[{"block": 100}])
"""


def python(folder, *words):
    settings = environment(TILETUNE_DB=folder / "results.db", PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    if "TRITON_INTERPRET" in os.environ:
        settings["TRITON_INTERPRET"] = "1"
    return subprocess.run([sys.executable, *words], cwd=folder, env=settings, capture_output=True, text=True)


def outcomes(folder, *options):
    """What pytest printed, and the last word on each test."""
    printed = python(folder, "-m", "pytest", "-p", "tiletune.pytest_plugin", "-v", *options).stdout
    return printed, sorted(re.findall(r"(?m)^\S+::(\w+).* (PASSED|FAILED|SKIPPED)", printed))


def break_block(folder, block):
    file = folder / "my.py"
    file.write_text(file.read_text().replace("* factor\n", f"* factor + (BLOCK == {block})\n"))


def test_a_script_tunes_its_own_kernel_and_pytest_then_holds_it_to_its_winners(tmp_path):
    (tmp_path / "my.py").write_text(SCALE + SCRIPT)
    done = python(tmp_path, "my.py")
    assert done.returncode == 0, done.stderr
    stored = (tmp_path / "results.db").read_bytes()
    assert outcomes(tmp_path, "--tiletune")[1] == [("scale", "PASSED")] * 2
    python(tmp_path, "-m", "tiletune", "export", "winners.json")
    assert "give --tiletune-load FILE" in outcomes(tmp_path, "--tiletune-db=winners.json")[0]
    break_block(tmp_path, "BLOCK")
    printed, found = outcomes(tmp_path, "--tiletune", "-k", "3000")
    assert found == [("scale", "FAILED")]
    assert "is now wrong: output:" in printed
    assert (tmp_path / "results.db").read_bytes() == stored


def test_the_plugin_fails_on_a_default_that_calls_would_run_and_where_nothing_passed(tmp_path):
    file, source = tmp_path / "my.py", SCALE.replace('nearest=["n"],', "")
    file.write_text(source.replace('{"n":', '{"old":').replace("n: (torch.randn(n", "old: (torch.randn(old"))
    python(tmp_path, "-m", "tiletune", "tune", "my.py:scale", "old=10", "--budget=1")
    file.write_text(source)
    python(tmp_path, "-m", "tiletune", "tune", "my.py:scale", "n=3000", "--set=block=2048")
    break_block(tmp_path, "512 or n == 77")
    (tmp_path / "shapes.jsonl").write_text(
        "".join(f'{{"kernel": "my.py:scale", "n": {n}}}\n' for n in (77, 5))
    )
    python(tmp_path, "-m", "tiletune", "tune", "--suite", "shapes.jsonl")
    printed, found = outcomes(tmp_path, "--tiletune")
    assert [outcome for _, outcome in found] == ["FAILED", "FAILED", "PASSED", "SKIPPED"]
    assert "and the default, block=512 num_warps=4, is wrong" in printed
    assert "nothing passed when it was tuned" in printed


def test_check_fails_with_the_reasons_and_stores_nothing(tmp_path):
    (tmp_path / "my.py").write_text(SCALE)
    (tmp_path / "test_my.py").write_text(TESTS)
    break_block(tmp_path, 1024)
    printed, found = outcomes(tmp_path)
    assert dict(found) == {"test_all": "FAILED", "test_one": "PASSED", "test_one_that_cannot_run": "FAILED"}
    assert "1 of 3 configurations failed" in printed
    assert "block=1024 num_warps=4: wrong: output: 3000 of 3000 elements are off" in printed
    assert not (tmp_path / "results.db").exists()


def test_check_tries_the_other_shapes_that_a_kernel_names(tmp_path):
    file = tmp_path / "my.py"
    file.write_text(SCALE.replace('nearest=["n"],', 'also_check=lambda shape: [{"n": shape["n"] + 1}],'))
    break_block(tmp_path, "BLOCK and n == 11")
    with pytest.raises(AssertionError, match="with n=11: output"):
        tiletune.testing.check(f"{file}:scale", n=10, configs=[{}])


def test_the_plugin_does_not_go_green_with_no_winners(tmp_path):
    done = python(tmp_path, "-m", "pytest", "-p", "tiletune.pytest_plugin", "--tiletune")
    assert done.returncode == 2
    assert "there is no database at" in done.stdout


def test_a_script_that_tunes_while_it_is_imported_is_told_so(tmp_path):
    (tmp_path / "my.py").write_text(SCALE + 'tiletune.tune(scale, [{"n": 10}])')
    assert 'put that under `if __name__ == "__main__":`' in python(tmp_path, "my.py").stderr


def test_a_built_in_kernel_is_checked_by_its_public_function_and_a_local_one_is_refused():
    tiletune.testing.check(tiletune.fast_divmod, n=100, configs=[{}])
    local = tiletune.tunable(space={"b": [1]}, inputs=lambda device: (), reference=lambda: 0)(lambda b: 0)
    with pytest.raises(tiletune.InputError, match="top level of a file"):
        tiletune.testing.check(local)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ({"n": 1}, {}, "a list of mappings"),
        (None, {}, "a list of mappings"),
        ([], {"budget": 0}, "budget"),
        ([], {"strategy": "x"}, "guided"),
    ],
)
def test_bad_arguments_are_refused_by_name(shapes, options, message):
    with pytest.raises(tiletune.InputError, match=message):
        tiletune.tune("fast_divmod", shapes, **options)
