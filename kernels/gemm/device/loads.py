"""One step's block of each operand. What is out of bounds reads as zeros, which draw less power."""

import triton
import triton.language as tl

from tiletune.kernels.gemm.device.gate import weight_columns
from tiletune.kernels.gemm.device.matrices import block_of, multiple, ragged
from tiletune.kernels.gemm.device.types import Operand, Tile, Variant


@triton.jit
def load_a(a: Operand, tile: Tile, rows: tl.tensor, at: tl.tensor, k: tl.tensor, V: Variant) -> tl.tensor:
    """`block_m` by `block_k`, from `at` along K. Gathered `rows` are negative past the tile's end."""
    if a.tma is None:
        depth = tl.arange(0, V.block_k)
        k_end = multiple(k, V.a_align) if V.a_unit == 1 else k
        mask = (rows >= 0 if V.gathers else rows < tile.end)[:, None] & (at + depth < k_end)[None, :]
        pointers = block_of(a.matrix, rows, depth) + tl.cast(at, tl.int64) * a.matrix.column_stride
        block = tl.load(pointers, mask=mask, other=0.0)
    elif V.a_unit == 1:
        block = a.tma.load(ragged(tile.row, tile.end, at)).reshape(V.block_m, V.block_k)
    else:
        block = a.tma.load([at, tile.row]).T
    return block


@triton.jit
def load_b(
    b: Operand, tile: Tile, columns: tl.tensor, at: tl.tensor, n: tl.tensor, k: tl.tensor, V: Variant
) -> tl.tensor:
    """`block_k` by `block_n`, from `at` along K."""
    if b.tma is None:
        depth = tl.arange(0, V.block_k)
        k_end = multiple(k, V.b_align) if V.b_unit == 0 else k
        if V.per_output == 2:
            columns, inside = weight_columns(tile, n, V)
        else:
            inside = columns < (multiple(n, V.b_align) if V.b_unit == 1 else n)
        mask = (at + depth < k_end)[:, None] & inside[None, :]
        pointers = block_of(b.matrix, depth, columns) + tl.cast(at, tl.int64) * b.matrix.row_stride
        block = tl.load(pointers, mask=mask, other=0.0)
    elif V.b_unit == 1:
        block = b.tma.load([tile.group, at, tile.column * V.per_output]).reshape(V.block_k, V.block_n)
    elif V.per_output == 2:
        block = b.tma.load([tile.group, 0, tile.column, at]).reshape(V.block_n, V.block_k).T
    else:
        block = b.tma.load([tile.group, tile.column, at]).reshape(V.block_n, V.block_k).T
    return block
