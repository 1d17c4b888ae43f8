import math
import random
from dataclasses import replace

import pytest

from support.winners import A100, H100, SIMULATOR, TODAY, crown, withdraw
from tiletune.autotune.lookup.index import distance
from tiletune.autotune.lookup.winners import AmbiguousDeviceError, WinnerLookup
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import InputError, UnknownNameError
from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.schema import Schema

FIELDS = (
    Field("ms", "ints", required=False, hidden=True),
    Field("m"),
    Field("n", default=64, required=False),
    Field("dtype", "dtype", "bf16", required=False),
)
MM = Schema("mm", FIELDS, {"block": (8, 16, 32, 64)}, ("m", "n"), "", "shape['n'] % config['block'] == 0")


@pytest.fixture
def store(tmp_path):
    with Store.open(tmp_path / "results.db") as opened:
        yield opened


def ask(store, device=None, triton=None, **fields):
    return WinnerLookup(store).find("mm", fields, device, triton).answer


def summary(answer):
    return answer and (answer.match, answer.config["block"], answer.distance)


def test_the_same_shape_is_answered_exactly_with_its_evidence(store):
    crown(store, MM, {"m": 100}, {"block": 16})
    answer = ask(store, m="100", dtype="bfloat16").to_json()
    assert answer["shape"] == answer["tuned_shape"] == {"m": 100, "n": 64, "dtype": "bf16"}
    assert (answer["match"], answer["distance"], answer["latency_us"]) == ("exact", 0.0, 9.2)
    assert not (answer["stale"] or answer["shipped"] or answer["simulated"])


def test_a_query_without_hidden_fields_matches_the_newest_shape_that_looks_the_same(store):
    crown(store, MM, {"m": 10}, {"block": 8})
    crown(store, MM, {"ms": "3,7", "m": 10}, {"block": 16})
    crown(store, MM, {"ms": "5,5", "m": 10}, {"block": 32})
    assert summary(ask(store, m=10)) == ("exact", 32, 0)
    assert summary(ask(store, ms="3,7", m=10)) == ("exact", 16, 0)
    assert summary(ask(store, ms="1,9", m=10)) == ("nearest", 32, 0)


def test_nearest_is_by_ratio_and_ends_at_the_limit(store):
    crown(store, MM, {"m": 100}, {"block": 8})
    crown(store, MM, {"m": 1000}, {"block": 16})
    assert summary(ask(store, m=400)) == ("nearest", 16, pytest.approx(math.log2(2.5)))
    assert summary(ask(store, m=2000, n=256)) == ("nearest", 16, 3)
    assert ask(store, m=2001, n=256) is None


def test_nearest_never_crosses_a_dtype_a_device_or_zero(store):
    crown(store, MM, {"m": 1}, {"block": 8})
    crown(store, MM, {"m": 0, "n": 128}, {"block": 16}, device=A100)
    assert ask(store, H100.name, m=1, dtype="f16") is None
    assert ask(store, H100.name, m=0) is None
    assert ask(store, A100.name, m=1) is None
    assert summary(ask(store, A100.name, m=0)) == ("nearest", 16, 1)


def test_the_interpreter_never_answers_for_a_gpu(store):
    crown(store, MM, {"m": 1}, {"block": 8}, device=SIMULATOR)
    assert ask(store, H100.name, m=1) is None
    assert ask(store, m=1).to_json()["simulated"]


def test_nearest_passes_over_winners_that_are_illegal_for_the_shape_asked(store):
    crown(store, MM, {"m": 100}, {"block": 64})
    crown(store, MM, {"m": 120}, {"block": 32})
    crown(store, MM, {"m": 200}, {"block": 16})
    crown(store, MM, {"m": 300}, {"block": 8})
    assert ask(store, m=100, n=48).config == {"block": 16}
    assert ask(store, m=100, n=63) is None


def test_a_condition_that_could_not_be_stored_leaves_only_exact_answers(store):
    crown(store, replace(MM, where_expression=None), {"m": 100}, {"block": 8})
    assert ask(store, m=100).match == "exact"
    assert ask(store, m=101) is None


def test_distance_counts_a_list_by_length_and_sum_and_never_crosses_a_text():
    schema = Schema("k", (Field("ns", "ints"), Field("mode", "any")), {}, ("ns", "mode"))
    a = Shape(ns=(8, 8), mode="fast")
    assert distance(schema, a, Shape(ns=(16, 16, 16, 16), mode="fast")) == 3
    assert distance(schema, a, a.replace({"mode": "slow"})) is None
    assert distance(schema, a.replace({"mode": True}), a.replace({"mode": 2})) is None
    assert distance(schema, a.replace({"mode": -1}), a.replace({"mode": -0.5})) == 1
    assert distance(schema, a.replace({"mode": -1}), a.replace({"mode": 1})) is None


def test_nearest_agrees_with_trying_every_shape(store):
    rng = random.Random(0)

    def draw():
        return {"m": rng.randint(0, 300), "n": 8 * rng.randint(1, 200), "dtype": rng.choice(["f16", "f32"])}

    for _ in range(60):
        crown(store, MM, draw(), {"block": rng.choice(MM.space["block"])})
    lookup = WinnerLookup(store)
    for shape in (MM.parse(draw()) for _ in range(300)):
        legal = [e.shape for e in lookup.evidence() if MM.allows(e.winners[0].trial.config, shape)]
        near = [d for tuned in legal if (d := distance(MM, shape, tuned)) is not None and d <= 3]
        answer = lookup.find("mm", shape).answer
        assert answer.distance == pytest.approx(min(near), abs=2e-4) if near else answer is None


@pytest.mark.parametrize(
    ("change", "stale"), [("triton", True), ("torch", True), ("driver", True), ("runtime", False)]
)
def test_a_winner_is_stale_once_its_device_is_seen_under_other_software(store, change, stale):
    crown(store, MM, {"m": 1}, {"block": 8})
    store.note_device(H100, replace(TODAY, **{change: "99"}))
    assert ask(store, m=1).stale is stale
    assert not ask(store, m=1, triton="3.6.0").stale


def test_a_winner_is_stale_once_a_new_version_of_its_kernel_is_seen(store):
    crown(store, MM, {"m": 1}, {"block": 8})
    store.save_kernel(MM, "v2")
    assert ask(store, m=1).stale and ask(store, m=2).stale and ask(store, m=1, triton="3.6.0").stale


def test_a_fresh_winner_is_preferred_to_a_newer_stale_one(store):
    crown(store, MM, {"m": 1}, {"block": 8})
    crown(store, MM, {"m": 1}, {"block": 16}, environment=replace(TODAY, triton="3.8.0"))
    seen = {v: ask(store, m=1, triton=v) for v in (None, "3.6.0", "3.6", "3.60")}
    assert {v: (a.config["block"], a.stale) for v, a in seen.items()} == {
        None: (16, False),
        "3.6.0": (8, False),
        "3.6": (8, False),
        "3.60": (16, True),
    }


def test_a_withdrawn_winner_goes_at_the_next_refresh_and_does_not_return_from_a_neighbour(store):
    study = crown(store, MM, {"m": 100}, {"block": 16})
    crown(store, MM, {"ms": "50,50", "m": 100}, {"block": 16})
    crown(store, MM, {"m": 110}, {"block": 16})
    crown(store, MM, {"m": 200}, {"block": 8})
    lookup = WinnerLookup(store)
    assert summary(lookup.find("mm", {"m": 100}).answer) == ("exact", 16, 0)
    assert not lookup.refresh()
    withdraw(store, study, {"block": 16})
    assert lookup.refresh()
    assert summary(lookup.find("mm", {"m": 100}).answer) == ("nearest", 8, 1)
    assert summary(lookup.find("mm", {"ms": "50,50", "m": 100}).answer) == ("exact", 16, 0)


def test_with_no_device_named_the_only_one_with_records_is_meant(store):
    store.save_kernel(MM, "v1")
    assert ask(store, m=1) is None
    crown(store, MM, {"m": 1}, {"block": 8})
    crown(store, replace(MM, name="other"), {"m": 1}, {"block": 8}, device=A100)
    assert ask(store, m=1).winner.study.device == H100
    crown(store, MM, {"m": 1}, {"block": 8}, device=A100)
    with pytest.raises(AmbiguousDeviceError) as refusal:
        ask(store, m=1)
    assert refusal.value.choices == [A100.name, H100.name]


def test_unknown_names_and_bad_values_are_refused(store):
    crown(store, MM, {"m": 1}, {"block": 8})
    with pytest.raises(UnknownNameError, match="did you mean 'mm'"):
        WinnerLookup(store).find("mmm", {"m": 1})
    with pytest.raises(InputError, match="m cannot be negative"):
        ask(store, m=-1)
