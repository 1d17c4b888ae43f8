"""Squares: element j is a function of the key and the counter c = offset + j, all modulo 2⁶⁴.

y = c·key;  z = y + key;  x = swap(y² + y);  x = swap(x² + z);  x = swap(x² + y);  word = high32(x² + z)
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from tiletune.kernels.common.elementwise import TAIL, locate
from tiletune.kernels.common.numerics import INTERPRETING, narrow

# Three instructions: the carrying pair becomes one wide multiply-add, and the cross terms are one product.
# The compiler's own x² + addend takes a third more of the multiplier, which is this kernel's busiest unit.
_ROUND_PTX = tl.constexpr(
    """{
    .reg .u32 low, high, add_low, add_high, sum_low, sum_high;
    mov.b64 {low, high}, $1;
    mov.b64 {add_low, add_high}, $2;
    add.u32 high, high, high;
    mad.lo.cc.u32 sum_low, low, low, add_low;
    madc.hi.u32 sum_high, low, low, add_high;
    mad.lo.u32 sum_high, low, high, sum_high;
    mov.b64 $0, {sum_high, sum_low};
    }"""
)


@triton.jit
def _round(x: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """swap(x² + addend)"""
    if not INTERPRETING and is_cuda():
        swapped = tl.inline_asm_elementwise(_ROUND_PTX, "=l,l,l", [x, addend], tl.uint64, True, 1)
    else:
        total = x * x + addend
        swapped = (total >> 32) | (total << 32)
    return swapped


@triton.jit
def _word(y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return _round(_round(_round(_round(y, y), z), y), z).to(tl.uint32)


@triton.jit
def _value(word: tl.tensor, scale: tl.tensor, centre: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype.is_int():
        value = word.to(dtype, bitcast=True)
    else:
        signed = word.to(tl.int32, bitcast=True).to(tl.float32)
        scale, centre = tl.full([], scale, tl.float32), tl.full([], centre, tl.float32)
        if INTERPRETING:  # whose fma rounds the product
            value = narrow((signed.to(tl.float64) * scale + centre).to(tl.float32), dtype)
        else:
            value = narrow(tl.fma(signed, scale, centre), dtype)
    return value


@triton.jit
def _fill_block(
    out: tl.tensor,
    start: tl.tensor,
    key: tl.tensor,
    offset: tl.tensor,
    scale: tl.tensor,
    centre: tl.tensor,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A row is what a thread stores at once.

    c·key is multiplied out once a row and then added to, and z of one element is y of the next.
    """
    rows, columns = tl.arange(0, BLOCK // VECTOR)[:, None] * VECTOR, tl.arange(0, VECTOR)[None, :]
    row_y = (start.to(tl.uint64) + offset.to(tl.uint64)) * key + rows.to(tl.uint64) * key
    words = _word(row_y + columns.to(tl.uint64) * key, row_y + (columns + 1).to(tl.uint64) * key)
    tl.store(out + start + (rows + columns), _value(words, scale, centre, out.dtype.element_ty))


@triton.jit(do_not_specialize=["n", "key", "offset"])
def fill_kernel(
    out: tl.tensor,
    n: tl.int64,
    key: tl.int64,
    offset: tl.int64,
    scale: tl.tensor,
    centre: tl.tensor,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    CAPPED: tl.constexpr,
) -> None:
    """Fills a contiguous `out`. On a CAPPED grid, a program takes every num_programs-th block."""
    key = key.to(tl.uint64)
    block = tl.program_id(0).to(tl.int64)
    if CAPPED:
        while (block + 1) * BLOCK <= n:
            _fill_block(out, block * BLOCK, key, offset, scale, centre, BLOCK, VECTOR)
            block += tl.num_programs(0)
    elif (block + 1) * BLOCK <= n:
        _fill_block(out, block * BLOCK, key, offset, scale, centre, BLOCK, VECTOR)
        return
    # The one block that is not whole goes in short pieces, which take few registers.
    start = block * BLOCK
    while start < n:
        index = start + tl.arange(0, TAIL)
        y = (index.to(tl.uint64) + offset.to(tl.uint64)) * key
        tl.store(out + index, _value(_word(y, y + key), scale, centre, out.dtype.element_ty), mask=index < n)
        start += TAIL


@triton.jit(do_not_specialize=["n", "key", "offset"])
def fill_strided_kernel(
    out: tl.tensor,
    n: tl.int64,
    key: tl.int64,
    offset: tl.int64,
    scale: tl.tensor,
    centre: tl.tensor,
    places: tl.tuple,
    counters: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """Fills any `out`, in the order of memory. `places` walks through it, and `counters` through each j."""
    key = key.to(tl.uint64)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < n:
        index = start + tl.arange(0, BLOCK)
        y = (locate(index, counters, 1).to(tl.uint64) + offset.to(tl.uint64)) * key
        values = _value(_word(y, y + key), scale, centre, out.dtype.element_ty)
        tl.store(out + locate(index, places, 1), values, mask=index < n)
        start += tl.num_programs(0).to(tl.int64) * BLOCK
