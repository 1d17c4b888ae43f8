"""One output tile on the tensor cores, in portable Triton: the main loop, and what follows it."""

import triton
import triton.language as tl

from tiletune.kernels.common.numerics import INTERPRETING, widen
from tiletune.kernels.gemm.device.loads import load_a, load_b
from tiletune.kernels.gemm.device.quantised import multiply_quantised
from tiletune.kernels.gemm.device.schedule import share_of
from tiletune.kernels.gemm.device.slices import finish_slice
from tiletune.kernels.gemm.device.store import finish
from tiletune.kernels.gemm.device.types import Output, Product, Slice, Steps, Tile, Variant


@triton.jit
def compute_tile(product: Product, output: Output, tile: Tile, split: Slice, V: Variant) -> None:
    """`split` is None where this program has the tile to itself."""
    steps = Steps(0, tl.cdiv(product.k, V.block_k))
    if split is None:
        finish(multiply(product, tile, steps, V), output, tile, V)
    else:
        acc = multiply(product, tile, share_of(steps, split.part, split.parts), V)
        finish_slice(acc, output, tile, split, V)


@triton.jit
def multiply(product: Product, tile: Tile, steps: Steps, V: Variant) -> tl.tensor:
    rows, columns = tile.row + tl.arange(0, V.block_m), tile.column + tl.arange(0, V.block_n)
    if V.gathers:
        rows = tl.load(product.a.row_index + rows, mask=rows < tile.end, other=-1)
    acc = tl.zeros((V.block_n, V.block_m) if V.swap else (V.block_m, V.block_n), tl.float32)
    if V.b_format == "plain":
        for step in range(steps.first, steps.end):
            at = step * V.block_k
            left = load_a(product.a, tile, rows, at, product.k, V)
            right = load_b(product.b, tile, columns, at, product.n, product.k, V)
            acc = accumulate(acc, left, right, V)
    else:
        acc = multiply_quantised(acc, product, tile, rows, steps, V)
    return acc.T if V.swap else acc


@triton.jit
def accumulate(acc: tl.tensor, left: tl.tensor, right: tl.tensor, V: Variant) -> tl.tensor:
    if INTERPRETING:
        left, right = widen(left), widen(right)
    if V.swap:
        left, right = right.T, left.T
    return tl.dot(left, right, acc, input_precision="tf32" if V.tf32 else "ieee")
