"""The memory-bound kernels as the tuner sees them."""

import importlib

import pytest
import torch

from support.cli import tiletune_json
from tiletune.autotune.declare.baselines import Prepared
from tiletune.autotune.declare.runtime import describe
from tiletune.autotune.declare.space import candidates
from tiletune.autotune.values.catalog import builtin_schemas

SHAPES = [
    ("rope", {"tokens": 3, "q_heads": 4, "kv_heads": 2, "head_dim": 64}),
    ("rope", {"tokens": 1, "q_heads": 1, "head_dim": 10, "rotary_dim": 6, "dtype": "f32", "style": "half"}),
    ("fill_random", {"n": 1001}),
    ("fill_random", {"n": 1001, "dtype": "bf16"}),
    ("fast_divmod", {"n": 1001}),
    ("linear_combination", {"n": 1001, "activation": "gelu", "source": True, "out_dtype": "f32"}),
]


def load(name, fields):
    module, _, attribute = builtin_schemas()[name].target.partition(":")
    kernel = getattr(importlib.import_module(module), attribute)
    return kernel, kernel.schema.parse(fields)


@pytest.mark.parametrize(("name", "fields"), SHAPES)
def test_the_key_gives_back_the_shape_and_the_quick_baselines_run(device, name, fields):
    kernel, shape = load(name, fields)
    *args, last = kernel.inputs(device, **kernel.arguments(shape))
    args, kwargs = (args, last) if isinstance(last, dict) else ([*args, last], {})
    assert kernel.schema.parse(kernel.key(*args, **kwargs)) == shape
    assert kernel.of_shape(kernel.bytes, shape) > 0
    for baseline in kernel.baselines.values():
        if not isinstance(baseline, Prepared):
            baseline(*args, **kwargs)
        elif not baseline.slow or device.type == "cuda":
            baseline.prepare(*args, **kwargs)()


@pytest.mark.parametrize("tokens", [1, 32, 16_384])
@pytest.mark.parametrize(
    ("q_heads", "kv_heads", "head_dim"), [(64, 8, 64), (32, 8, 128), (8, 1, 256), (2, 0, 6)]
)
def test_rope_has_a_short_list_of_tiles_that_holds_its_default(tokens, q_heads, kv_heads, head_dim):
    kernel, shape = load(
        "rope", {"tokens": tokens, "q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim}
    )
    device = describe(torch.device("cpu"))
    tiles = candidates(kernel.schema, shape, {}, kernel.shortlist(shape, device))
    assert 4 <= len(tiles) <= 60
    assert kernel.complete({}, shape, device) in tiles


@pytest.mark.parametrize(("name", "fields"), [SHAPES[1], SHAPES[3]])
def test_tuning_finds_a_winner_and_nothing_wrong(tmp_path, name, fields):
    words = [f"{field}={value}" for field, value in fields.items()]
    database = ("--db", tmp_path / "results.db")
    (result,) = tiletune_json("tune", name, *words, "--budget", 2, *database)["results"]
    assert result["best"]["check"] == "reference"
    assert {trial["status"] for trial in tiletune_json("trials", name, *database)["items"]} == {"ok"}
