"""What the model of waves and bytes proposes."""

import pytest

from support.winners import H100
from tiletune.autotune.suites.read import read_suite
from tiletune.kernels.gemm import model
from tiletune.kernels.gemm.schema import GROUPED


@pytest.mark.parametrize("schedule", ["tiled", "persistent", "specialised"])
def test_a_tall_tile_that_is_asked_for_uses_tma_and_is_not_swapped(schedule):
    shape = GROUPED.parse({"ms": [4096] * 4, "n": 4096, "k": 4096})
    config = model.default(shape, H100, {"block_m": 128, "block_n": 256, "block_k": 64, "schedule": schedule})
    assert (config["swap"], config["tma"]) == (False, True)


def test_the_default_is_always_searched_so_that_no_winner_is_slower():
    for shape in (entry.shape(GROUPED) for entry in read_suite("irregular")):
        assert model.default(shape, H100, {}) in model.shortlist(shape, H100)


def test_a_persistent_kernel_is_split_only_where_its_last_wave_is_at_most_half_full():
    tiling = model.Tiling(128, 256, 64, 8, 4, schedule="persistent")
    works = (
        model.Work(GROUPED.parse({"ms": [128 * tiles], "n": 256, "k": 4096}), H100)
        for tiles in (132, 198, 199)
    )
    assert [work.splits(tiling) for work in works] == [[1], [1, 4], [1]]
