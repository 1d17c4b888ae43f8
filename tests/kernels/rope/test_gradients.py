import functools

import pytest
import torch

import tiletune
from support.gradients import assert_gradients_match
from tiletune.kernels.rope.reference import cos_sin_table, rotated
from tiletune.kernels.rope.scaling import frequencies

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def ours(qkv, **options):
    qkv = qkv * 1
    tiletune.rope_(qkv[:, :3], qkv[:, 3:5], **options)
    return qkv


def twin(qkv, style, cos_sin=None, positions=None, offset=0, scaling=None, rotary_dim=8):
    positions = torch.arange(len(qkv), device=qkv.device) + offset if positions is None else positions
    turning = frequencies(None, scaling or {}, rotary_dim)
    table = cos_sin_table(positions, turning, rotary_dim) if cos_sin is None else cos_sin[positions]
    q_and_k = torch.cat([rotated(qkv[:, :5], table, style), qkv[:, :5, rotary_dim:]], 2)
    return torch.cat([q_and_k, qkv[:, 5:]], 1)


def check(device, dtype, tensors, wrap=lambda function: function, **options):
    torch.manual_seed(0)
    tensors = {"qkv": torch.randn(4, 7, 12, device=device).to(dtype)} | tensors
    assert_gradients_match(
        wrap(functools.partial(ours, **options)), functools.partial(twin, **options), tensors
    )


@pytest.mark.parametrize(("style", "dtype"), [("half", torch.float32), ("interleaved", torch.bfloat16)])
def test_slices_of_one_buffer_pass_their_gradients_back(device, style, dtype):
    check(device, dtype, {}, style=style, offset=1000, scaling=YARN, rotary_dim=8)


@pytest.mark.parametrize("style", ["half", "interleaved"])
def test_a_table_gets_its_gradient_from_every_token_at_a_position(device, style):
    table = {"cos_sin": torch.randn(6, 8, device=device)}
    check(
        device, torch.float32, table | {"positions": torch.tensor([5, 0, 5, 2], device=device)}, style=style
    )
    check(device, torch.float32, table, style=style, offset=2)


def test_both_passes_compile_as_one_graph(device):
    compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    check(device, torch.float32, {"cos_sin": torch.randn(6, 8, device=device)}, compiled, style="half")


@pytest.mark.parametrize(
    ("take", "named"),
    [
        (lambda leaf, x: (x, leaf), "k is a leaf"),
        (lambda leaf, x: (x, leaf[:, :1]), "k is a leaf"),
        (lambda leaf, x: x.split(1, dim=1), "q is a view that autograd cannot follow"),
        (lambda leaf, x: (x, x[:, :1]), "k overlaps q"),
    ],
)
def test_what_autograd_cannot_follow_is_refused_before_anything_is_written(device, take, named):
    leaf = torch.ones(3, 2, 4, device=device, requires_grad=True)
    x = leaf * 1
    with pytest.raises(tiletune.InputError, match=named):
        tiletune.rope_(*take(leaf, x))
    assert (x == 1).all() and (leaf == 1).all()
