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


def assert_gradients_match(function, twin, tensors, asked=None, roundings=3):
    """In half precision, a value is rounded up to `roundings` times on its way."""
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
            assert_only_rounded(error.flatten(), wanted.flatten(), roundings * eps**2, name)
            assert_only_rounded(error, wanted, roundings * eps**2, name)
    return got


def assert_only_rounded(error, wanted, squared_steps, name):
    """By rows, since an element that cancels has no bound of its own. A row that does takes the usual scale.

    A rounding adds an error of 0.21 steps, as a root mean square, and independent errors add as squares.
    Chance may add to that, and more so where a few large elements make most of a row.
    """
    norms = wanted.norm(dim=-1)
    scales = norms.clamp_min(norms.square().mean().sqrt())
    chance = 1.5 + 8 / (wanted.numel() / norms.numel()) ** 0.5
    assert (error.norm(dim=-1) <= 0.21 * squared_steps**0.5 * chance * scales).all(), name


@contextlib.contextmanager
def recorded_gemms():
    """Gives a list, to which each GEMM adds the shape of its result."""
    shapes, run = [], Launcher.run

    def record(self, problem):
        shapes.append(problem.result_shape)
        return run(self, problem)

    with mock.patch.object(Launcher, "run", record):
        yield shapes
