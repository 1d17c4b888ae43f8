"""Asking for the operands before a program knows its tile.

A grouped call must read the offsets first, and so waits for memory twice. Whatever they hold, a tile, or its
first slice, starts at the beginning of K. The programs fetch that part of A and B into L2 during the first
wait. It needs sm_90 or later, and dense tensors.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import num_threads

from tiletune.kernels.gemm.device.schedule import divide

LINE_BYTES = tl.constexpr(128)
# A bulk prefetch would be shorter to write, but the tile's own TMA loads queue behind it.
_LINE = tl.constexpr("prefetch.global.L2 [$1]; mov.u32 $0, 0;")


class Prefetch(NamedTuple):
    """A compile-time choice. Triton gives no address for a descriptor, so each goes by its name in PTX."""

    operands: bool = False
    a_descriptor: str = ""
    b_descriptor: str = ""


@triton.jit
def prefetch_start(
    pointer: tl.tensor,
    matrices: tl.tensor,
    side: tl.tensor,
    k: tl.tensor,
    depth: tl.tensor,
    turn: tl.tensor,
    K_IS_UNIT: tl.constexpr,
) -> None:
    """The first `depth` along K of `matrices` that are `side` by `k`. Each program has its own `turn`.

    A step is as wide as the program, because warps that repeat each other's requests hold up L2.
    """
    line: tl.constexpr = LINE_BYTES * 8 // pointer.dtype.element_ty.primitive_bitwidth
    threads: tl.constexpr = num_threads()
    runs, k_stride = (matrices * side, 1) if K_IS_UNIT else (matrices, side)
    lines = tl.cdiv(depth * k_stride, line)
    for first in range(turn * threads, runs * lines, tl.num_programs(0) * threads):
        run, at = divide(first + tl.arange(0, threads), lines)
        places = pointer + tl.minimum(run, runs - 1).to(tl.int64) * k * k_stride + at * line
        tl.inline_asm_elementwise(_LINE, "=r,l", [places.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def prefetch_descriptor(PARAMETER: tl.constexpr) -> None:
    if PARAMETER != "":
        address: tl.constexpr = ".reg .b64 at; mov.b64 at, " + PARAMETER + "; cvta.param.u64 at, at;"
        code: tl.constexpr = "{ " + address + " prefetch.tensormap [at]; mov.u32 $0, 0; }"
        tl.inline_asm_elementwise(code, "=r", [], tl.int32, False, 1)
