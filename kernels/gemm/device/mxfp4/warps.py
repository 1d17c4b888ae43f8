"""Multiplying a few rows by weights that go straight from memory to the registers of `mma.sync`.

A tensor here is [strips, threads], and each element is one thread's register. The warps take K's atoms in
turn. A thread loads one run of 16 along K: the four words of a pair of the weights' rows, and those places of
one row of A. That is not the instruction's own order along K, but any will do that both operands share.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tiletune.kernels.gemm.device.mxfp4.decode import add_run

_IF = "{ .reg .pred p; setp.ne.b32 p, $5, 0; "
_WORDS = gl.constexpr(_IF + "@p ld.global.nc.L1::no_allocate.v4.b32 {$0, $1, $2, $3}, [$4]; }")
_ZEROS = "".join(f"mov.b32 ${i}, 0; " for i in range(4))
_LOAD = "@p ld.global.v4.b32 {$0, $1, $2, $3}, [$4]; }"
_VALUES, _VALUES_OR_ZEROS = gl.constexpr(_IF + _LOAD), gl.constexpr(_IF + _ZEROS + _LOAD)
_SCALES = gl.constexpr("{ .reg .pred p; setp.ne.b32 p, $2, 0; @p ld.global.nc.L2::128B.u16 $0, [$1]; }")


class Weights(NamedTuple):
    """The first byte of each strip's codes, and of its scales. Nothing is read from place `k` on."""

    codes: gl.tensor
    scales: gl.tensor
    k: gl.tensor


@gluon.jit
def grid(STRIPS: gl.constexpr) -> gl.tuple:
    """Each element's strip, and its thread."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [1, gl.num_warps()], [1, 0])
    strips = gl.arange(0, STRIPS, gl.SliceLayout(1, layout))
    return strips[:, None], gl.arange(0, 32 * gl.num_warps(), gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def strips_of(
    column: gl.tensor, n: gl.tensor, STRIPS: gl.constexpr, SIDES: gl.constexpr, APART: gl.constexpr
) -> gl.tensor:
    """Those of the output's columns from `column` on. Gates that lie APART from their ups come first."""
    strip = grid(STRIPS)[0]
    if APART:
        own = gl.minimum(column // 16 + strip % (STRIPS // 2), n // 16 - 1)
        strip = own + strip // (STRIPS // 2) * (n // 16)
    else:
        strip = gl.minimum(column * SIDES // 16 + strip, (n * SIDES - 1) // 16)
    return strip.to(gl.int64)


@gluon.jit
def _load(CODE: gl.constexpr, pointers: gl.tensor, mask: gl.tensor) -> gl.tuple:
    given = pointers.to(gl.int64), mask.to(gl.int32)
    return gl.inline_asm_elementwise(CODE, "=&r,=&r,=&r,=&r,l,r", given, (gl.int32,) * 4, False, 1)


@gluon.jit
def _load_scales(pointers: gl.tensor, mask: gl.tensor) -> gl.tensor:
    given = pointers.to(gl.int64), mask.to(gl.int32)
    return gl.inline_asm_elementwise(_SCALES, "=&r,l,r", given, gl.int32, False, 1)


@gluon.jit
def multiply(
    weights: Weights,
    rows: gl.tuple,
    ends: gl.tuple,
    k: gl.tensor,
    WARPS: gl.constexpr,
    DEPTH: gl.constexpr,
    HALF_ATOM: gl.constexpr,
) -> gl.tuple:
    """Each warp's sums, four for each of `rows`. WARPS share K, each with DEPTH atoms in flight.

    `rows` point to eight rows of A, one for every four threads. `ends` are K for those that exist, or 0.
    The sums of the others may be anything. HALF_ATOM says that K may end within an atom.
    """
    strip, thread = grid(weights.codes.shape[0])
    thread %= 32 * WARPS
    place, run = thread // 32 * 64, thread % 4 * 16
    load_values: gl.constexpr = _VALUES_OR_ZEROS if HALF_ATOM else _VALUES
    codes, scales = weights.codes + thread * 16, weights.scales + thread // 2 * 2
    rows = [row + (place + run) for row in rows]
    if HALF_ATOM:
        ends = [end - run for end in ends]
    zero = (strip * thread * 0).to(gl.float32)
    sums: gl.tuple = ()
    for _ in gl.static_range(len(rows)):
        sums += (zero, zero, zero, zero)
    for _at in range(0, k, 64 * WARPS * DEPTH):
        runs: gl.tuple = ()
        values: gl.tuple = ()
        for i in gl.static_range(0, WARPS * DEPTH, WARPS):
            inside = place + 64 * i < weights.k
            words, pair = _load(_WORDS, codes + 512 * i, inside), _load_scales(scales + 32 * i, inside)
            runs += ((words[0], words[1], words[2], words[3], pair, inside.to(gl.int32)),)
        for i in gl.static_range(0, WARPS * DEPTH, WARPS):
            for j in gl.static_range(len(rows)):
                first, inside = rows[j] + 64 * i, place + 64 * i < ends[j]
                values += _load(load_values, first, inside) + _load(load_values, first + 8, inside)
        for i in gl.static_range(DEPTH):
            sums = add_run(sums, runs[i], values[8 * len(rows) * i : 8 * len(rows) * (i + 1)])
        place += 64 * WARPS * DEPTH
        codes, scales = codes + 512 * WARPS * DEPTH, scales + 32 * WARPS * DEPTH
        rows = [start + 64 * WARPS * DEPTH for start in rows]
    return sums


@gluon.jit
def add_warps(sums: gl.tuple, SIDES: gl.constexpr, APART: gl.constexpr) -> gl.tuple:
    """From four sums to [8, columns]: the totals, or those of the gates and of their ups."""
    warps: gl.constexpr = gl.num_warps()
    strips: gl.constexpr = sums[0].shape[0]
    width: gl.constexpr = 16 * strips // SIDES
    each = gl.join(gl.join(sums[0], sums[1]), gl.join(sums[2], sums[3]))
    each = each.reshape([strips, warps, 8, 4, 2, 2]).permute([1, 3, 4, 0, 2, 5])
    each = (
        each.reshape([warps, 8, 2, width]).permute([0, 1, 3, 2])
        if APART
        else each.reshape([warps, 8, width, SIDES])
    )
    across: gl.constexpr = min(width, 32)
    spread: gl.constexpr = gl.BlockedLayout(
        [warps, 1, 1, SIDES], [1, 32 // across, across, 1], [1, warps, 1, 1], [0, 3, 2, 1]
    )
    total = gl.sum(gl.convert_layout(each, spread), 0)
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [32 // across, across], [warps, 1], [1, 0])
    sides = total.split() if SIDES == 2 else (total.reshape([8, width]),)
    return [gl.convert_layout(side, layout, assert_trivial=True) for side in sides]
