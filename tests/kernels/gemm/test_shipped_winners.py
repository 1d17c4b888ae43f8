"""The winners in the package belong to the kernel in the package."""

import json

import pytest

from support.cli import ROOT, tiletune_json
from support.winners import H100
from tiletune.autotune.exchange.winners_file import load_winners
from tiletune.autotune.suites.read import read_suite
from tiletune.kernels.gemm.schema import GROUPED
from tiletune.kernels.gemm.tunable import GROUPED_GEMM


@pytest.fixture(scope="module")
def winners():
    _, _, standings = load_winners(json.loads((ROOT / "kernels/gemm/winners/h100.json").read_bytes()))
    return [winner for standing in standings for winner in standing.winners]


def test_they_were_measured_on_this_version_of_the_kernel(winners):
    """After a change to the kernel, make them again as docs/performance.md says."""
    assert {winner.study.version for winner in winners} == {GROUPED_GEMM.version}


def test_every_shape_of_the_moe_suite_has_one(winners):
    assert {entry.shape(GROUPED) for entry in read_suite("moe")} <= {winner.study.shape for winner in winners}


def test_they_answer_where_there_is_no_database(tmp_path):
    shape = "groups=2", "m=398", "n=768", "k=4096"
    answer = tiletune_json(
        "best", "grouped_gemm", *shape, "--device", H100.name, "--db", tmp_path / "none.db"
    )
    assert (answer["match"], answer["shipped"], answer["stale"]) == ("exact", True, False)
