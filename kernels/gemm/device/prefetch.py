"""Asking for small operands before a program knows its tile.

A grouped call must read the offsets first, and so waits for memory twice. Where A and B are small, the
programs fetch the whole of both into L2 during the first wait. It needs sm_90 or later, and dense tensors.
"""

import triton
import triton.language as tl

_CHUNK_BYTES = tl.constexpr(16_384)
_PREFETCH = tl.constexpr(
    "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }"
)


@triton.jit
def prefetch(pointer: tl.tensor, elements: tl.tensor) -> None:
    size = elements * (pointer.dtype.element_ty.primitive_bitwidth // 8)
    at = (tl.arange(0, 128).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * _CHUNK_BYTES
    sizes = tl.minimum(size - tl.minimum(at, size), _CHUNK_BYTES).to(tl.int32) & -16
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [pointer.to(tl.int64) + at, sizes], tl.int32, False, 1)
