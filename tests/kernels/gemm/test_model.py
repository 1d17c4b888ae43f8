"""What the model of waves and bytes proposes."""

import pytest

from support.winners import H100
from tiletune.autotune.measure.preparer import Preparer
from tiletune.autotune.suites.read import read_suite
from tiletune.kernels.gemm.schema import DENSE, GROUPED
from tiletune.kernels.gemm.tuning import choices, model


@pytest.mark.parametrize("schedule", ["tiled", "persistent", "specialised"])
def test_a_tall_tile_that_is_asked_for_uses_tma_and_is_not_swapped(schedule):
    shape = GROUPED.parse({"ms": [4096] * 4, "n": 4096, "k": 4096})
    config = choices.default(
        shape, H100, {"block_m": 128, "block_n": 256, "block_k": 64, "schedule": schedule}
    )
    assert (config["swap"], config["tma"]) == (False, True)


def test_the_default_is_always_searched_so_that_no_winner_is_slower():
    for shape in (entry.shape(GROUPED) for entry in read_suite("irregular")):
        assert choices.default(shape, H100, {}) in choices.shortlist(shape, H100)


def test_every_candidate_and_default_lies_in_the_declared_space():
    shapes = [entry.shape(GROUPED) for entry in read_suite("moe")][::3]
    configs = {config for shape in shapes for config in choices.shortlist(shape, H100)}
    work = model.Work(shapes[0], H100)
    configs |= {work.config(tiling, 1) for tiling in (*work.rowwise, *work.defaults)}
    assert {
        (knob, v) for config in configs for knob, v in config.items() if v not in GROUPED.space[knob]
    } == set()


def test_a_persistent_kernel_is_split_only_where_its_last_wave_is_at_most_half_full():
    tiling = model.Tiling(128, 256, 64, 8, 4, schedule="persistent")
    works = (
        model.Work(GROUPED.parse({"ms": [128 * tiles], "n": 256, "k": 4096}), H100)
        for tiles in (132, 198, 199)
    )
    assert [work.splits(tiling) for work in works] == [[1], [1, 4], [1]]


def test_a_decoded_token_goes_rowwise_unless_a_knob_is_held_or_the_weights_lie_along_n():
    fields = {"groups": 32, "m": 4, "n": 5760, "k": 2880}
    assert choices.default(GROUPED.parse(fields), H100, {})["schedule"] == "rowwise"
    assert choices.default(GROUPED.parse(fields), H100, {"split_k": 2})["schedule"] == "tiled"
    assert choices.default(GROUPED.parse(fields | {"layout": "nn"}), H100, {})["schedule"] == "tiled"


def test_a_rowwise_winner_is_not_legal_for_a_taller_or_unaligned_neighbour():
    shapes = [DENSE.parse({"m": m, "n": 4096, "k": k}) for m, k in ((1, 512), (2, 512), (3, 512), (1, 511))]
    config = choices.default(shapes[0], H100, {})
    assert [DENSE.allows(config, shape) for shape in shapes] == [True, True, False, False]


@pytest.mark.parametrize("layout", ["nt", "nn"])
@pytest.mark.parametrize(("knob", "value"), [("schedule", "rowwise"), ("schedule", "dealt"), ("split_k", 2)])
def test_a_value_that_is_set_has_candidates_wherever_it_is_legal(layout, knob, value):
    shape = GROUPED.parse({"ms": [2, 1], "n": 768, "k": 544, "layout": layout})
    plan = Preparer().plan(GROUPED.target, shape, H100, {knob: [value]}, may_sample=True)
    assert {config[knob] for config in plan.candidates} == {value}


@pytest.mark.parametrize("m", [5, 1000, 20_000])
def test_unaligned_rows_get_a_tile_whose_loads_fit_in_registers(m):
    config = choices.default(GROUPED.parse({"groups": 5, "m": m, "n": 1001, "k": 777}), H100, {})
    assert (config["block_m"] + config["block_n"]) * config["block_k"] <= 48 * 32 * config["num_warps"]
