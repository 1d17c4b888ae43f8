"""One step's block of MXFP4 weights, decoded in portable Triton."""

import triton
import triton.language as tl

from tiletune.kernels.formats.mxfp4_layout import CODE_BITS, SPARE_BITS, SPREAD
from tiletune.kernels.gemm.device.matrices import multiple
from tiletune.kernels.gemm.device.types import Matrix, Operand, Tile, Variant

_CODE_BITS, _SPARE_BITS, _SPREAD = tl.constexpr(CODE_BITS), tl.constexpr(SPARE_BITS), tl.constexpr(SPREAD)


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
    """WIDTH elements of each of the stored `rows`, from `first` on. The matrices' rows are strips."""
    strip, pair, is_second = (
        (rows // 16).to(tl.int64)[:, None],
        (rows % 16 // 2)[:, None],
        (rows % 2)[:, None],
    )
    places, blocks = (
        multiple(first // 4, 8) + tl.arange(0, WIDTH // 4),
        first // 32 + tl.arange(0, WIDTH // 32),
    )
    starts = (
        codes.pointer.to(tl.pointer_type(tl.uint32))
        + strip * multiple(codes.row_stride // 4, 128)
        + pair * 16
    )
    inside = has_row[:, None] & (places < multiple(end // 4, 8))[None, :]
    words = tl.load(starts + (places // 16 * 128 + places % 16)[None, :], mask=inside, other=0)
    starts = scales.pointer + strip * scales.row_stride + pair * 4 + is_second
    inside = has_row[:, None] & (blocks < end // 32)[None, :]
    exponents = tl.load(starts + (blocks // 2 * 32 + blocks % 2 * 2)[None, :], mask=inside, other=0).to(
        tl.int32
    )
    bits = tl.where(exponents == 255, 0x7FC00000, tl.where(exponents == 0, 1 << 22, exponents << 23))
    early = tl.where(is_second == 1, words >> 3 | words << 29, words)
    late = tl.where(is_second == 1, (words & _SPARE_BITS) * _SPREAD, words >> 6 | words << 26)
    pairs = tl.join(early, late) & _CODE_BITS
    small = tl.join(pairs << 16, pairs >> 16 << 16).to(tl.float32, bitcast=True)
    small = small.reshape(rows.shape[0], WIDTH // 16, 4, 2, 2).permute(0, 1, 3, 2, 4)
    values = (
        small.reshape(rows.shape[0], WIDTH // 32, 32)
        * 2.0**126
        * bits.to(tl.float32, bitcast=True)[:, :, None]
    )
    return values.reshape(rows.shape[0], WIDTH)
