import pytest
import torch

import tiletune
from support.experts import WAYS, layer_of
from support.gradients import result_and_gradients, some_gradient
from tiletune import InputError
from tiletune.kernels.experts import reference
from tiletune.kernels.experts.schema import EXPERTS

OSS = {"activation": "clamped_swiglu", "interleaved": True, "bias": True}
LAYERS = {
    "fp8": {"format": "fp8", "hidden": 136, "width": 144},
    "fp8-rows-nn": {"format": "fp8_row", "layout": "nn", "dtype": torch.float16, **OSS},
    "fp8-weights": {"format": "fp8_32x32", "quantize_rows": False},
    "mxfp4": {"format": "mxfp4", "hidden": 96, "width": 32, **OSS},
    "mixed": {"format": "mxfp4", "down_format": "fp8_matrix", "hidden": 64, "dtype": torch.float16},
}
PORTABLE = [None, "tiled", "copied", "unfused", "split"]


def small(name, device):
    return layer_of(device, experts=3, top_k=2, **LAYERS[name])


@pytest.mark.parametrize(
    ("name", "way"),
    [
        pytest.param(name, way, marks=[pytest.mark.gpu] if (i + j) % 2 else [])
        for i, name in enumerate(LAYERS)
        for j, way in enumerate(PORTABLE)
    ],
)
def test_an_awkward_quantised_layer_is_right_every_way(name, way, device):
    args, options = small(name, device)
    args[3][0, 0] = -1
    got = tiletune.experts(*args, **options, config=WAYS.get(way))
    exact = reference.experts(args[0].double(), *args[1:], **options)
    # On a GPU, FP8 sums are short of bits, which may tip one of the gate's results to the next FP8 value.
    tips = device.type == "cuda" and LAYERS[name].get("quantize_rows", name != "mxfp4")
    bound = 2 * torch.finfo(got.dtype).eps
    errors = (got - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.median() <= bound
    assert errors.max() <= (1 / 16 if tips else bound)


@pytest.mark.parametrize("name", ["fp8-weights", "mxfp4", "fp8"])
def test_gradients_pass_through_frozen_weights(name, device):
    (x, gate_up, down, ids, weights), options = small(name, device)
    options["limit"] = 7.0  # out of reach: a value that rounding takes across it has another gradient

    def gradients(layer, dtype):
        def call(x, weights):
            return layer(x, gate_up, down, ids, weights, **options)

        tensors = {"x": x.to(dtype), "weights": weights.to(dtype)}
        return result_and_gradients(call, tensors, list(tensors), some_gradient)

    got = gradients(tiletune.experts, x.dtype)
    # The backward pass makes the gate's results again, and does not round them to FP8.
    bound = 1 / 16 if name == "fp8" else torch.finfo(x.dtype).eps
    for part, wanted in gradients(reference.experts, torch.float64).items():
        assert (got[part] - wanted).norm() <= (bound if part != "x" else 2.0**-7) * wanted.norm(), part


def test_a_quantised_layer_compiles_whole(device):
    (x, *rest), options = small("mixed", device)

    def layer(x):
        return tiletune.experts(x, *rest, **options)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), layer(x))
    found = [torch.autograd.grad(f(x.requires_grad_()).sum(), x)[0] for f in (layer, compiled)]
    assert torch.equal(*found)


def test_a_layers_shape_names_its_formats_only_where_it_has_any(device):
    def formats(**changes):
        args, options = layer_of(device, **changes)
        shape = tiletune.explain(tiletune.experts, *args, **options).shape
        assert EXPERTS.parse(shape) == shape
        return [shape.get(field) for field in ("format", "down_format", "quantize_rows")]

    assert formats() == [None, None, None]
    assert formats(**LAYERS["fp8"]) == ["fp8_128x128", None, True]
    assert formats(**LAYERS["fp8-weights"]) == ["fp8_32x32", None, False]
    assert formats(**LAYERS["mxfp4"]) == ["mxfp4", None, None]
    assert formats(format="fp8_row", down_format="plain") == ["fp8_row", "plain", True]


def test_mxfp4_weights_take_16_bit_rows_and_blocks_along_the_sum(device):
    (x, gate_up, down, *rest), _ = layer_of(device, format="mxfp4", hidden=64, width=32)
    with pytest.raises(InputError, match="gate_up is MXFP4, which takes rows of bf16 or f16"):
        tiletune.experts(x.float(), gate_up, down, *rest)
    with pytest.raises(InputError, match="gate_up is a transposed MXFP4"):
        tiletune.experts(x, gate_up.mT, down, *rest)
