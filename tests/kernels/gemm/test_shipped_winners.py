"""The winners in the package suit the kernel in the package, whichever version measured them."""

import json

import pytest
import torch

import tiletune
from support.cli import ROOT, tiletune_json
from support.cross_compile import TARGETS, cross_compile
from support.winners import H100
from tiletune.autotune.exchange.winners_file import load_winners
from tiletune.autotune.suites.read import read_suite
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.kernels.gemm.schedules import SPECIALISED


def shipped(files="*/winners/*.json"):
    for file in sorted((ROOT / "kernels").glob(files)):
        _, _, shapes = load_winners(json.loads(file.read_bytes()))
        yield from (winner for evidence in shapes for winner in evidence.winners)


def plain():
    return shipped("gemm/winners/h100-moe.json")


def call_each():
    for winner in plain():
        shape = winner.study.shape
        assert (shape["dtype"], shape["layout"]) == ("bf16", "nt")
        a = torch.empty(shape["m"], shape["k"], dtype=torch.bfloat16)
        b = torch.empty(shape["groups"], shape["n"], shape["k"], dtype=torch.bfloat16).mT
        tiletune.grouped_gemm(
            a, b, torch.empty(shape["groups"], dtype=torch.int32), config=winner.trial.config
        )


def test_each_is_legal():
    for winner in shipped():
        schema = builtin_schemas()[winner.study.kernel]
        assert winner.trial.config.keys() == schema.space.keys()
        assert schema.allows(winner.trial.config, winner.study.shape)


def test_each_compiles_for_sm_90_to_the_kernel_of_its_schedule_and_fits():
    kernels = {"rowwise": "rowwise_kernel"} | dict.fromkeys(SPECIALISED, "specialised_kernel")
    for winner, launch in zip(plain(), cross_compile(call_each, ["sm_90"])["sm_90"], strict=True):
        assert launch.name == kernels.get(winner.trial.config["schedule"], "grouped_kernel")
        assert launch.shared_bytes <= TARGETS["sm_90"].shared_bytes


@pytest.mark.parametrize("suite", ["moe", "layers", "gradients", "quantised"])
@pytest.mark.parametrize("card", [H100.name, "NVIDIA H200"])
def test_every_shape_of_the_published_suites_has_one(suite, card):
    shapes = {entry.shape(builtin_schemas()[entry.kernel]) for entry in read_suite(suite)}
    assert shapes <= {winner.study.shape for winner in shipped() if winner.study.device.name == card}


def test_they_answer_where_there_is_no_database(tmp_path):
    shape = "groups=2", "m=398", "n=768", "k=4096"
    answer = tiletune_json(
        "best", "grouped_gemm", *shape, "--device", H100.name, "--db", tmp_path / "none.db"
    )
    assert (answer["match"], answer["shipped"]) == ("exact", True)
