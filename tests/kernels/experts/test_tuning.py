import pytest

import tiletune
from support.cli import tiletune_json
from support.experts import WAYS
from support.winners import H100
from tiletune.autotune.measure.case import Case
from tiletune.autotune.measure.expectation import MismatchError
from tiletune.autotune.suites.read import read_suite
from tiletune.kernels.experts import forward
from tiletune.kernels.experts.tunable import EXPERTS

SCHEMA = EXPERTS.schema
SMALL = {"tokens": 2, "experts": 8, "top_k": 2, "hidden": 32, "width": 16}


@pytest.mark.parametrize("entry", read_suite("layers"), ids=lambda entry: entry.name)
def test_the_default_and_every_candidate_lie_in_the_space(entry):
    shape = entry.shape(SCHEMA)
    default = EXPERTS.complete({}, shape, H100)
    assert (default["sort"], default["fuse"]) == (shape["tokens"] > 1, True)
    for leader in EXPERTS.shortlist(shape, H100):
        assert SCHEMA.allows(leader, shape) and SCHEMA.has_in_space(leader)
        for refinement in EXPERTS.refinements[:2]:
            configs = [leader.replace(change) for change in refinement(shape, H100, leader)]
            assert configs and all(SCHEMA.allows(c, shape) and SCHEMA.has_in_space(c) for c in configs)


def test_the_default_copies_the_rows_only_of_wide_and_busy_experts():
    defaults = {entry.name: EXPERTS.complete({}, entry.shape(SCHEMA), H100) for entry in read_suite("layers")}
    copying = {name for name, config in defaults.items() if not config["gather"]}
    assert copying == {"gptoss20b_t8192", "mixtral_t512", "mixtral_t8192"}


def test_the_search_tries_every_gluon_schedule_before_any_band():
    shape = SCHEMA.parse({"tokens": 4096, "experts": 64, "top_k": 8, "hidden": 1024, "width": 1024})
    leader = EXPERTS.complete({}, shape, H100)
    up, _, _, bands = (list(refinement(shape, H100, leader)) for refinement in EXPERTS.refinements)
    assert {change["up_schedule"] for change in up} >= {"specialised", "dealt", "lockstep"}
    assert {change["up_band"] for change in up} == {leader["up_band"]}
    assert {"up_band": 16, "down_band": 4} in bands


def test_a_winner_for_one_token_is_not_legal_for_many():
    one, many = (SCHEMA.parse(SMALL | {"tokens": tokens}) for tokens in (1, 3))
    config = EXPERTS.complete({}, one, H100)
    assert SCHEMA.allows(config, one) and not SCHEMA.allows(config, many)


@pytest.mark.parametrize(
    "fields",
    [{"activation": "clamped_swiglu", "interleaved": True, "bias": True}, {"dtype": "f32", "layout": "nn"}],
)
def test_the_check_passes_each_way_and_catches_gates_and_ups_in_the_wrong_order(device, monkeypatch, fields):
    shape = SCHEMA.parse(SMALL | fields)
    case = Case(EXPERTS, shape, device, seed=0)
    configs = [EXPERTS.complete(WAYS[way], shape, H100) for way in ("tiled", "unfused", "unsorted")]
    for config in configs:
        case.check(config)
    gate = forward.Layer.gate.fget
    wrong = property(lambda layer: gate(layer)._replace(interleaved=not layer.interleaved))
    monkeypatch.setattr(forward.Layer, "gate", wrong)
    for config in configs:
        with pytest.raises(MismatchError):
            case.check(config)


def test_a_layer_is_tuned_served_and_validated_as_a_whole(device, tmp_path):
    db, words = tmp_path / "results.db", [f"{name}={value}" for name, value in SMALL.items()]
    tiletune_json("tune", "experts", *words, "--budget", 4, "--db", db)
    best = tiletune_json("best", "experts", *words, "--db", db)
    assert best["match"] == "exact" and best["config"].keys() == SCHEMA.space.keys()
    assert len(tiletune_json("validate", "--db", db)["results"]) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"experts": 0}, "0 experts"), ({"gated": False, "interleaved": True}, "need gated=true")],
)
def test_a_shape_that_no_call_can_have_is_refused(changes, message):
    with pytest.raises(tiletune.InputError, match=message):
        SCHEMA.parse(SMALL | changes)
