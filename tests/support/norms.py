"""A user's kernel with two launches, two outputs, an effect in place and a keyword argument."""

import torch
import triton
import triton.language as tl

import tiletune


@triton.jit
def _add_and_square(x, residual, squares, n, BLOCK: tl.constexpr, ADD: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + places, places < n, 0.0) + tl.load(residual + places, places < n, 0.0)
    tl.store(residual + places, total + ADD, places < n)
    tl.atomic_add(squares, tl.sum(total * total))


@triton.jit
def _divide(residual, squares, out, eps, n, BLOCK: tl.constexpr, ADD: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(residual + places, places < n) - ADD
    tl.store(out + places, total / tl.sqrt(tl.load(squares) / n + eps), places < n)


def _inputs(device, n, eps=1e-5):
    return torch.randn(n, device=device), torch.randn(n, device=device), tiletune.Keywords(eps=eps)


def _reference(x, residual, eps):
    squares = residual.add_(x).square().sum()
    return residual / torch.sqrt(squares / len(x) + eps), squares


@tiletune.tunable(
    name="add_norm",
    space={"spoiled": ["effect", "second_output", "nothing"], "block": [256]},
    inputs=_inputs,
    reference=_reference,
)
def add_norm_(x, residual, eps, *, spoiled, block):
    grid, add = (triton.cdiv(len(x), block),), float(spoiled == "effect")
    out, squares = torch.empty_like(x), x.new_zeros(())
    _add_and_square[grid](x, residual, squares, len(x), block, add)
    _divide[grid](residual, squares, out, eps, len(x), block, add)
    return out, squares * 2 if spoiled == "second_output" else squares
