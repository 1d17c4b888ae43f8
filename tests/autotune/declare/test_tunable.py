"""What `tunable` reads from a declaration, and what it refuses."""

import pytest
import torch
import triton

import tiletune


def launch(x, *, block, num_warps):
    return block, num_warps


def declare(function=launch, **changes):
    options = {
        "space": {"block": [64, 128, 256], "num_warps": [4, 8]},
        "inputs": lambda device, n: (torch.ones(n, device=device),),
        "reference": lambda x: x,
        "key": lambda x: {"n": len(x)},
    }
    return tiletune.tunable(**options | changes)(function)


def test_fields_take_their_types_and_defaults_from_inputs():
    def inputs(device, n, sizes: tuple, scale: float = 1, dtype=torch.bfloat16, causal=False, mode="sum"): ...

    kernel = declare(inputs=inputs)
    shape = kernel.schema.parse({"n": "12", "sizes": "3,4", "dtype": "float16", "causal": "true"})
    assert dict(shape) == {
        "n": 12,
        "sizes": (3, 4),
        "scale": 1,
        "dtype": "f16",
        "causal": True,
        "mode": "sum",
    }
    assert kernel.arguments(shape)["dtype"] is torch.float16
    assert kernel.schema.nearest == ()


def test_an_untuned_call_takes_the_first_legal_values_and_config_overrides_some():
    kernel = declare(where=lambda config, shape: config["block"] >= shape["n"])
    assert kernel(torch.ones(10)) == (64, 4)
    assert kernel(torch.ones(200)) == (256, 4)
    assert kernel(torch.ones(100), config={"num_warps": 8}) == (128, 8)
    with pytest.raises(tiletune.InputError, match=r"no configuration of launch .*is legal for n=300"):
        kernel(torch.ones(300))
    with pytest.raises(tiletune.InputError, match="did you mean 'block'"):
        kernel(torch.ones(10), config={"blok": 64})


def test_a_default_may_follow_from_the_shape():
    kernel = declare(default=lambda n: {"num_warps": 8 if n > 10 else 4})
    assert [kernel(torch.ones(n)) for n in (10, 11)] == [(64, 4), (64, 8)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"space": None}, "needs space="),
        ({"space": [{"block": 64}]}, "space= must map each knob"),
        ({"space": {"block": 64}}, "knob block needs a list"),
        ({"space": {"block": []}}, "knob block needs a list"),
        ({"space": {"stages": [2]}}, "must take every knob .* 'stages'"),
        ({"inputs": lambda device, name: ()}, "reserved"),
        ({"inputs": lambda device, **fields: ()}, "must name each shape field"),
        ({"reference": None}, "reference= must be a function"),
        ({"flops": 100}, "flops= must be a function"),
        ({"default": 64}, "default= must be a mapping"),
        ({"name": 3}, "name= must be a short text"),
        ({"name": "ops/scale"}, "name= must be a short text"),
        ({"nearest": "size"}, r"as in \['size'\]"),
        ({"nearest": ["nn"]}, "did you mean 'n'"),
        ({"baselines": [torch.clone]}, "baselines= must map names"),
        ({"baselines": {"default": torch.clone}}, "cannot be called 'default'"),
        ({"function": triton.jit(launch)}, "goes on the Python function that launches"),
    ],
)
def test_a_mistake_in_the_declaration_is_named_where_it_is_made(changes, message):
    with pytest.raises(tiletune.InputError, match=message):
        declare(**changes)
