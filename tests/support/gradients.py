"""Gradients beside those of a twin in f64."""

import contextlib
from unittest import mock

import torch

from tiletune.kernels.gemm.launch.launcher import Launcher


def result_and_gradients(function, tensors, asked, gradient):
    """`gradient` is a function of the result, and gives that of the loss."""
    given = {name: tensor.detach().requires_grad_(name in asked) for name, tensor in tensors.items()}
    result = function(**given)
    found = torch.autograd.grad(result, [given[name] for name in asked], gradient(result))
    return {"result": result.detach(), **dict(zip(asked, found, strict=True))}


def some_gradient(result):
    """The same in every dtype."""
    values = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    return values.bfloat16().half().bfloat16().to(result)


def assert_gradients_match(function, twin, tensors, asked=None):
    """Half precision rounds several times on the way, so an element that cancels has no bound of its own."""
    asked = asked or [name for name, tensor in tensors.items() if tensor.is_floating_point()]
    wide = {name: t.double() if t.is_floating_point() else t for name, t in tensors.items()}
    got = result_and_gradients(function, tensors, asked, some_gradient)
    eps = max(torch.finfo(t.dtype).eps for t in got.values())
    for name, wanted in result_and_gradients(twin, wide, asked, some_gradient).items():
        assert got[name].shape == wanted.shape
        assert name == "result" or got[name].dtype == tensors[name].dtype
        error = got[name] - wanted
        if eps < 1e-5:
            assert (error.abs() <= 1e-5 * (wanted.abs() + wanted.square().mean().sqrt())).all(), name
        else:
            assert error.norm() <= eps * wanted.norm(), name
            assert error.norm(dim=-1).max() <= 2 * eps * wanted.norm(dim=-1).max(), name
    return got


@contextlib.contextmanager
def recorded_gemms():
    """Gives a list, to which each GEMM adds the shape of its result."""
    shapes, run = [], Launcher.run

    def record(self, problem):
        shapes.append(problem.result_shape)
        return run(self, problem)

    with mock.patch.object(Launcher, "run", record):
        yield shapes
