"""From a stage in shared memory to a warpgroup's register operand. Each of its warps takes one strip."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tiletune.kernels.gemm.device.mxfp4.decode import decode
from tiletune.kernels.gemm.device.mxfp4.loader import Stages
from tiletune.kernels.gemm.device.specialised.renamed import reinterpret
from tiletune.kernels.gemm.device.types import Variant

_THREADS = gl.constexpr(gl.BlockedLayout([1, 1, 1], [1, 8, 4], [4, 1, 1], [2, 1, 0]))


@gluon.constexpr_function
def _codes_layout(sides: int, atoms: int) -> gl.DistributedLinearLayout:
    """Over [sides, lines of 32 words], of which a strip has four for each atom. It is that of `ldmatrix`."""
    lines = 4 * atoms
    registers = [[0, 0, 4], [0, 0, 8], *([0, 4 << i, 0] for i in range(atoms.bit_length() - 1))]
    lanes = [[0, 0, 1], [0, 0, 2], [0, 0, 16], [0, 1, 0], [0, 2, 0]]
    warps = [[0, lines, 0], [1, 0, 0] if sides == 2 else [0, 2 * lines, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [sides, 4 * lines // sides, 32])


@gluon.constexpr_function
def _scales_layout(sides: int, atoms: int) -> gl.DistributedLinearLayout:
    """Over [sides, words], of which a strip has eight for each atom."""
    words = 8 * atoms
    registers = [[0, 8 << i] for i in range(atoms.bit_length() - 1)]
    warps = [[0, words], [1, 0] if sides == 2 else [0, 2 * words]]
    lanes = [[0, 0], [0, 0], [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [sides, 4 * words // sides])


@gluon.jit
def _unbind(x: gl.tensor) -> gl.tuple:
    """Along the last of four dimensions, which lies in each thread's registers."""
    if x.shape[3] == 1:
        parts = (gl.convert_layout(x.reshape([4, 8, x.shape[2]]), _THREADS, assert_trivial=True),)
    else:
        low, high = x.reshape([4, 8, x.shape[2], 2, x.shape[3] // 2]).permute([0, 1, 2, 4, 3]).split()
        parts = _unbind(low) + _unbind(high)
    return parts


@gluon.jit
def read_stage(stages: Stages, slot: gl.tensor, WHICH: gl.constexpr, V: Variant) -> gl.tuple:
    """A thread's words, four for each atom, and its scales, a word for each atom."""
    atoms: gl.constexpr = V.block_k // 64
    sides: gl.constexpr = stages.codes.shape[0] // V.stages
    own: gl.constexpr = 4 // sides * atoms  # atoms on a side for this warpgroup
    every: gl.constexpr = own * V.block_n // 64
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 32, rank=3)
    codes = reinterpret(stages.codes, gl.int32, [V.stages, sides, 4 * every, 32], swizzled).index(slot)
    words = codes.slice(WHICH * 4 * own, 4 * own, 1).load(_codes_layout(sides, atoms))
    flat: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    ring = reinterpret(stages.scales, gl.int32, [V.stages, sides, 8 * every], flat).index(slot)
    scales = ring.slice(WHICH * 8 * own, 8 * own, 1).load(_scales_layout(sides, atoms))
    words = words.reshape([4, atoms, 8, 4, 4]).permute([0, 2, 4, 1, 3]).reshape([4, 8, 4, 4 * atoms])
    return _unbind(words), _unbind(scales.reshape([4, atoms, 8, 1]).permute([0, 2, 3, 1]))


@gluon.jit
def _join(x: gl.tuple) -> gl.tensor:
    """The highest bit of a tensor's place in `x` becomes the last dimension."""
    return x[0] if len(x) == 1 else gl.join(_join(x[: len(x) // 2]), _join(x[len(x) // 2 :]))


@gluon.jit
def weights_of_atom(words: gl.tuple, scales: gl.tensor) -> gl.tensor:
    """64 rows by 64 along K. A strip's even rows come before its odd ones."""
    pairs = _join(decode(words, scales))  # [strip, pair of rows, thread, row, early or late, run, block]
    low, high = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.bfloat16,) * 2, True, 1
    )
    return gl.join(low, high).permute([0, 3, 1, 6, 5, 4, 2, 7]).reshape([64, 64])
