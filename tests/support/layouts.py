"""Tensors with awkward strides, inside a buffer whose other elements must not change."""

import pytest
import torch

# Each takes a buffer [6, 10, 48].
VIEWS = {
    "contiguous": lambda x: x,
    "unaligned": lambda x: x.view(-1)[1:-2],
    "every third": lambda x: x.view(-1)[::3],
    "permuted": lambda x: x.permute(2, 0, 1),
    "aligned rows": lambda x: x[:, :7, 8:40],
    "odd rows": lambda x: x[1:, ::2, 3:40],
    "permuted and sliced": lambda x: x[:, 1:, ::2].permute(1, 2, 0),
    "one element": lambda x: x[2, 3, 5],
    "empty": lambda x: x[:, :0],
}
any_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS.keys())


def random_words(shape, device, seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device, generator=generator)


def random_floats(shape, device, dtype=torch.float32, seed=0):
    return torch.randn(shape, dtype=dtype, device=device, generator=torch.Generator(device).manual_seed(seed))


def unsigned(words):
    return words.view(torch.int32).long() & 0xFFFFFFFF


def assert_rounded_once(result, truth, slack=1e-6):
    """Within half a unit in the last place of the f64 `truth`, plus `slack` for the f32 arithmetic."""
    torch.testing.assert_close(result.double(), truth, rtol=torch.finfo(result.dtype).eps / 2, atol=slack)
