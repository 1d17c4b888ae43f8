"""Tensors are guarded and compared in whatever container they travel."""

import collections
import dataclasses
import types

import pytest
import torch

import tiletune
from tiletune.autotune.measure.case import Case, OutOfBoundsError
from tiletune.autotune.measure.expectation import MismatchError
from tiletune.autotune.values.mappings import Config, Shape


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor


class Linked:
    def __init__(self, x):
        self.x, self.parts = x, [types.SimpleNamespace(owner=self)]


class Table(dict):
    pass


def module(x):
    layer = torch.nn.Module()
    layer.x = torch.nn.Parameter(x, requires_grad=False)
    return layer


CONTAINERS = {
    "dataclass": Batch,
    "frozen, with slots": Frozen,
    "object that holds itself": Linked,
    "namespace": lambda x: types.SimpleNamespace(x=x),
    "namedtuple": collections.namedtuple("Pair", "x y", defaults=[1]),
    "module": module,
    "subclass of dict": lambda x: Table(x=x),
    "UserDict": lambda x: collections.UserDict(x=x),
    "read-only mapping": lambda x: types.MappingProxyType({"x": x}),
}


def inside(box):
    return box.x if hasattr(box, "x") else box["x"]


def case_of(device, launch, inputs, reference):
    kernel = tiletune.tunable(space={"b": [1]}, inputs=inputs, reference=reference)(launch)
    return Case(kernel, Shape({}), torch.empty(0, device=device).device, seed=0)


def beyond(x):
    return x.as_strided([x.numel() + 1], [1])


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_tensor_in_a_container_is_checked_like_any_other(device, kind):
    def launch(boxes, *, b):
        x = inside(boxes[0])
        (beyond(x) if b == "too far" else x).mul_(3 if b == "wrong" else 2)

    case = case_of(
        device,
        launch,
        lambda device: ([CONTAINERS[kind](torch.randn(8, device=device))],),
        lambda boxes: inside(boxes[0]).mul_(2),
    )
    assert case.check(Config({"b": "right"})) == case.check(Config({"b": "right"})) == 0
    with pytest.raises(MismatchError, match=r"boxes\[0\].*8 of 8 elements are off"):
        case.check(Config({"b": "wrong"}))
    with pytest.raises(OutOfBoundsError, match=r"past the end of boxes\[0\]"):
        case.check(Config({"b": "too far"}))


def test_a_result_may_be_a_dataclass(device):
    def launch(x, *, b):
        return Batch(x * b)

    case = case_of(device, launch, lambda device: (torch.randn(8, device=device),), lambda x: Batch(x + x))
    assert case.check(Config({"b": 2})) == 0
    with pytest.raises(MismatchError, match="are off"):
        case.check(Config({"b": 3}))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int32])
def test_a_copy_from_one_guard_zone_to_another_shows(device, dtype):
    def launch(x, out, *, b):
        beyond(out).copy_(beyond(x))

    def inputs(device):
        x = torch.ones(8, dtype=dtype, device=device)
        return x, tiletune.Keywords(out=torch.zeros_like(x))

    with pytest.raises(OutOfBoundsError, match="past the end of out"):
        case_of(device, launch, inputs, lambda x, out: out.copy_(x)).check(Config({"b": 1}))


def test_inputs_that_were_never_filled_are_refused_since_any_kernel_would_match(device):
    def unfilled(device):
        return torch.empty(10, device=device), torch.empty(0, device=device)

    with pytest.raises(tiletune.TiletuneError, match="only NaN"):
        case_of(device, lambda x, y, b: (x * 3, y), unfilled, lambda x, y: (x * 2, y + 1))
    case = case_of(device, lambda x, y, b: (x, x.new_ones(1)), unfilled, lambda x, y: (x + 1, x.new_ones(1)))
    assert case.check(Config({"b": 1})) == 0
