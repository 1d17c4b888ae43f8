import pytest

from support.cli import tiletune, tiletune_json

KERNEL = """
import os, time, torch, tiletune
from tiletune.autotune.values.mappings import Config

def run(x, *, first, second):
    time.sleep(0.04 * ((first != 2) + (second != 7)))
    wrong = second == 7 and x.numel() == int(os.environ.get("WRONG_AT", 0))
    return {"reversed": (x + wrong).flip(0)}

staged = tiletune.tunable(
    name="staged",
    space={"first": [1, 2, 3], "second": [5, 6, 7]},
    inputs=lambda device, n: (torch.randn(n),),
    reference=lambda x: x.clone(),
    key=lambda x: {"n": x.numel()},
    unpack=lambda result: result["reversed"].flip(0),
    shortlist=lambda shape, device: [Config(first=first, second=5) for first in (1, 2)],
    refinements=[lambda shape, device, leader: [{"second": 6}, {"second": 7}]],
    rivals=lambda shape, device: {"today": {"first": 3, "second": 6}},
    also_check=lambda shape: [{"n": shape["n"] + 1}],
    release="1.0",
)(run)
"""


@pytest.fixture
def ask(tmp_path):
    (tmp_path / "staged.py").write_text(KERNEL)
    return lambda *words, **options: tiletune_json(*words, "--db", "results.db", cwd=tmp_path, **options)


def test_a_refinement_starts_from_the_fastest_and_a_rival_is_a_baseline(ask):
    (result,) = ask("tune", "staged.py:staged", "n=4")["results"]
    assert result["best"]["config"] == {"first": 2, "second": 7}
    assert (result["measured"], result["baselines_us"].keys()) == (5, {"default", "today"})
    (again,) = ask("tune", "staged.py:staged", "n=4")["results"]
    assert (again["measured"], again["reused"]) == (0, 5)


def test_the_fastest_does_not_win_where_it_is_wrong_on_another_shape(tmp_path):
    (tmp_path / "staged.py").write_text(KERNEL)
    done = tiletune("tune", "staged.py:staged", "n=4", "--db", "results.db", cwd=tmp_path, WRONG_AT=5)
    assert "first=2 second=7: with n=5: output: 5 of 5 elements are off" in done.stderr
    assert "first=2" in done.stdout and "second=7" not in done.stdout
