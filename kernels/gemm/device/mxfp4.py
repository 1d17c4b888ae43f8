"""One step's block of MXFP4 weights, decoded in portable Triton."""

import triton
import triton.language as tl

from tiletune.kernels.gemm.device.matrices import block_of, multiple
from tiletune.kernels.gemm.device.types import Matrix, Operand, Tile, Variant


@triton.jit
def load_mxfp4(
    b: Operand,
    tile: Tile,
    columns: tl.tensor,
    has_column: tl.tensor,
    at: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    V: Variant,
) -> tl.tensor:
    """`block_k` by `block_n` in f32, with zeros out of bounds. Blocks that run along N have no gate."""
    if V.b_unit == 0:
        codes = Matrix(b.matrix.pointer, b.matrix.column_stride, 1)
        scales = Matrix(b.scales.pointer, b.scales.column_stride, 1)
        block = _decoded(codes, scales, columns, has_column, at, k, V.block_k).T
    else:
        depth = at + tl.arange(0, V.block_k)
        codes, scales = Matrix(b.matrix.pointer, b.matrix.row_stride, 1), b.scales
        block = _decoded(codes, scales, depth, depth < k, tile.column, n, V.block_n)
    return block


@triton.jit
def _decoded(
    codes: Matrix,
    scales: Matrix,
    rows: tl.tensor,
    has_row: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """WIDTH elements of each of the stored `rows`, from `first` on."""
    places, blocks = (
        multiple(first // 2, 16) + tl.arange(0, WIDTH // 2),
        first // 32 + tl.arange(0, WIDTH // 32),
    )
    inside = has_row[:, None] & (places < multiple(end // 2, 16))[None, :]
    pairs = tl.load(block_of(codes, rows, places), mask=inside, other=0)
    inside = has_row[:, None] & (blocks < end // 32)[None, :]
    exponents = tl.load(block_of(scales, rows, blocks), mask=inside, other=0).to(tl.int32)
    bits = tl.where(exponents == 255, 0x7FC00000, tl.where(exponents == 0, 1 << 22, exponents << 23))
    nibbles = tl.join(pairs & 15, pairs >> 4).reshape(rows.shape[0], WIDTH // 32, 32).to(tl.uint16)
    # As f16, a code's bits stand for 2⁻¹⁴ of its value.
    small = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.float16, bitcast=True)
    values = small.to(tl.float32) * 16384.0 * bits.to(tl.float32, bitcast=True)[:, :, None]
    return values.reshape(rows.shape[0], WIDTH)
