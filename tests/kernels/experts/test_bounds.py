"""The bounds that the layer and its gradients are held to pass every rounding, and no fault."""

import functools

import pytest
import torch

from support.experts import LAYER_ROUNDINGS, layer_of
from support.gradients import assert_gradients_match
from tiletune.autotune.measure.expectation import Expectation, MismatchError
from tiletune.kernels.experts import reference
from tiletune.kernels.experts.tunable import EXPERTS

NAMES = ("x", "gate_up", "down", "ids", "weights")
# Each has one of Mixtral's two long sums.
LONG_SUMS = {"up": {"hidden": 4096, "width": 256}, "down": {"hidden": 64, "width": 14336}}


def tensors_of(**sizes):
    args, biases = layer_of("cpu", bias=True, **sizes)
    return dict(zip(NAMES, args, strict=True)) | {
        name: biases[name] for name in ("gate_up_bias", "down_bias")
    }


def rounding_everywhere(**tensors):
    """As the layer does when it rounds the most, in both passes."""
    project = reference._project
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "_project", lambda *args: project(*args).to(tensors["x"].dtype).float())
        return reference.experts(**tensors)


def changed(tensor, where, value):
    """Gradients pass as if it were not."""
    other = tensor.detach().clone()
    other[where] = value.detach() if torch.is_tensor(value) else value
    return other + (tensor - tensor.detach()) if tensor.is_floating_point() else other


FAULTS = {
    "one wrong row": lambda t: {"x": changed(t["x"], 1, t["x"][0])},
    "one choice of the wrong expert": lambda t: {"ids": changed(t["ids"], (1, -1), t["ids"][1, 0])},
    "a step of the first GEMM dropped in one tile": lambda t: {
        "gate_up": changed(t["gate_up"], (0, slice(128), slice(64)), 0)
    },
    "a step of the second dropped in one tile": lambda t: {
        "down": changed(t["down"], (0, slice(64), slice(64)), 0)
    },
    "another expert's first bias": lambda t: {
        "gate_up_bias": changed(t["gate_up_bias"], 0, t["gate_up_bias"][1])
    },
    "another expert's second bias": lambda t: {"down_bias": changed(t["down_bias"], 0, t["down_bias"][1])},
}


@pytest.mark.parametrize("long_sum", LONG_SUMS)
def test_the_tuners_bound(long_sum):
    sizes = {"tokens": 32, "experts": 2, "top_k": 2} | LONG_SUMS[long_sum]
    tensors, tolerance = tensors_of(**sizes), EXPERTS.tolerance(EXPERTS.schema.parse(sizes))
    exact = reference.experts(**tensors | {"x": tensors["x"].float()})
    expected = Expectation("output", exact.bfloat16(), exact, tolerance)
    assert tolerance / 4 < expected.check(rounding_everywhere(**tensors)) < tolerance
    for name, fault in FAULTS.items():
        if long_sum == "up" or "first GEMM" not in name:
            with pytest.raises(MismatchError):
                expected.check(rounding_everywhere(**tensors | fault(tensors)))


@pytest.mark.parametrize("tokens", [1, 32])
def test_the_tuners_bound_on_fp8_rows(tokens):
    sizes = {"tokens": tokens, "experts": 2, "top_k": 2, "hidden": 256, "width": 768, "format": "fp8"}
    tensors, tolerance = tensors_of(**sizes), EXPERTS.tolerance(EXPERTS.schema.parse(sizes))
    exact = reference.experts(**tensors | {"x": tensors["x"].float()})
    expected = Expectation("output", exact.bfloat16(), exact, tolerance)
    assert expected.check(rounding_everywhere(**tensors)) > 0.02
    with pytest.raises(MismatchError, match="on average"):
        expected.check((1.15 * exact).bfloat16())


def with_backward_fault(fault, **tensors):
    """The result is right, so only the gradients can tell."""
    faulty = rounding_everywhere(**tensors | fault(tensors))
    return rounding_everywhere(**tensors).detach() + (faulty - faulty.detach())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_tests_bound_on_gradients(dtype):
    tensors = tensors_of(tokens=64, experts=4, top_k=2, hidden=136, width=200, dtype=dtype)
    assert_gradients_match(rounding_everywhere, reference.experts, tensors, roundings=LAYER_ROUNDINGS)
    for name, fault in FAULTS.items():
        faulty = functools.partial(with_backward_fault, fault)
        for spoiled in ["weights"] if "second bias" in name else ["x", "gate_up", "weights"]:
            with pytest.raises(AssertionError, match=f"^{spoiled}"):
                assert_gradients_match(faulty, reference.experts, tensors, [spoiled], LAYER_ROUNDINGS)
