"""From the words and scales of `formats.mxfp4_layout` to the tensor cores' registers, each of two bf16.

Masking leaves a code's value times 2⁻¹²⁶. Under a scale below 128, one factor undoes that and applies the
scale. A larger scale has no such factor in bf16, so a warp that meets one takes a branch that multiplies
twice. Triton has no branch for one warp, so this is PTX, which only whole warps may run.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tiletune.kernels.formats.mxfp4_layout import CODE_BITS, SPARE_BITS, SPREAD

_REGISTERS = (
    ".reg .pred large, absent; .reg .b16 low, high; .reg .b32 t, r<16>, scales<2>, pair<2>, factor<4>;"
)
_MMA = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"


def _masked(word: int, r: int) -> str:
    """That operand's four registers, from number `r` on."""
    code = "".join(f"shf.r.wrap.b32 r{r + i}, ${word}, ${word}, {3 * i};" for i in range(3))
    code += f"and.b32 t, ${word}, {SPARE_BITS}; mul.lo.u32 r{r + 3}, t, {SPREAD};"
    return code + "".join(f"and.b32 r{i}, r{i}, {CODE_BITS};" for i in range(r, r + 4))


def _read_scales(word: int, blocks: int) -> str:
    """That operand has a byte for each block's two rows. A `pair` is their factors, unless `large`.

    A run that is `absent` counts as large, so that one branch serves for both.
    """
    code = f"and.b32 t, ${word}, 0x80808080; setp.ne.or.b32 large, t, 0, absent;"
    code += "vote.sync.any.pred large, large, -1;"
    for b in range(blocks):
        code += f"prmt.b32 scales{b}, ${word}, 0, {0x4140 + 0x202 * b};"
        code += f"mad.lo.u32 pair{b}, scales{b}, 128, 0x3f003f00;"
    return code


def _true_scales(block: int) -> str:
    """As an exponent, 0 makes zero and 255 infinity. They stand for 2⁻¹²⁷, which is subnormal, and NaN."""
    pair = f"pair{block}"
    code = f"shl.b32 {pair}, scales{block}, 7; mov.b32 t, 0x00400040; max.bf16x2 {pair}, {pair}, t;"
    return code + f"mov.b32 t, 0; fma.rn.bf16x2 {pair}, {pair}, t, {pair};"


def _true_codes(count: int) -> str:
    return "mov.b32 t, 0x7e807e80;" + "".join(f"mul.bf16x2 r{i}, r{i}, t;" for i in range(count))


def _scaled(block: int, into: str) -> str:
    """The eight registers of a block's two words. The rows take turns."""
    code = (
        f"mov.b32 {{low, high}}, pair{block}; mov.b32 factor0, {{low, low}}; mov.b32 factor1, {{high, high}};"
    )
    return code + "".join(
        f"mul.bf16x2 {into}{i}, r{i}, factor{i % 2};" for i in range(8 * block, 8 * block + 8)
    )


def _decoding() -> str:
    """$0 to $15 are the registers, $16 to $19 the words, and $20 the scales."""
    code = "".join(_masked(16 + i, 4 * i) for i in range(4)) + "mov.pred absent, 0;" + _read_scales(20, 2)
    code += "@!large bra.uni SCALE;" + _true_codes(16) + _true_scales(0) + _true_scales(1)
    return "{" + _REGISTERS + code + "\nSCALE:\n" + _scaled(0, "$") + _scaled(1, "$") + "}"


def _multiplying(blocks: int) -> str:
    """The operands: four sums for each of the `blocks` of rows, the words, the scales, whether to add
    anything, and eight values for each block.

    Either branch does all the work, so that few registers are live at a time.
    """
    words, fast, slow = (
        4 * blocks,
        "",
        "vote.sync.any.pred absent, absent, -1; @absent bra.uni DONE;" + _true_scales(0),
    )
    for first in (0, 2):
        masked, products = _masked(words + first, 0) + _masked(words + first + 1, 4), _scaled(0, "r")
        # Two words share an instruction, which so finds A's values in the pairs of registers they came in.
        for b in range(blocks):
            sums = "{" + ", ".join(f"${4 * b + i}" for i in range(4)) + "}"
            for r in (0, 2):
                x = words + 6 + 8 * b + first + 2 * r
                products += (
                    f"{_MMA} {sums}, {{r{r}, r{r + 1}, r{r + 4}, r{r + 5}}}, {{${x}, ${x + 1}}}, {sums};"
                )
        fast, slow = fast + masked + products, slow + masked + _true_codes(8) + products
    code = f"setp.eq.b32 absent, ${words + 5}, 0;" + _read_scales(words + 4, 1)
    code += f"@large bra.uni LARGE; {fast} bra.uni DONE;\nLARGE:\n{slow}\nDONE:\n"
    return "{" + _REGISTERS + code + "}"


def _constraints(blocks: int) -> str:
    return ",".join(["=f"] * 4 * blocks + ["r"] * (6 + 8 * blocks) + [str(i) for i in range(4 * blocks)])


_DECODING, _DECODED = gl.constexpr(_decoding()), gl.constexpr(",".join(["=r"] * 16 + ["r"] * 5))
_FOR_8, _ADDED_8 = gl.constexpr(_multiplying(1)), gl.constexpr(_constraints(1))
_FOR_16, _ADDED_16 = gl.constexpr(_multiplying(2)), gl.constexpr(_constraints(2))


@gluon.jit
def decode(words: gl.tuple, scales: gl.tensor) -> gl.tuple:
    """Four registers for each of four words, of which two lie in either block."""
    given = words[0], words[1], words[2], words[3], scales
    return gl.inline_asm_elementwise(_DECODING, _DECODED, given, (gl.int32,) * 16, False, 1)


@gluon.jit
def add_run(sums: gl.tuple, weights: gl.tuple, values: gl.tuple) -> gl.tuple:
    """`weights` are a run's words, its scales, and whether it exists, which is the same for a whole warp.

    Eight rows of A have four `sums`, and eight `values`.
    """
    code: gl.constexpr = _FOR_8 if len(sums) == 4 else _FOR_16
    constraints: gl.constexpr = _ADDED_8 if len(sums) == 4 else _ADDED_16
    return gl.inline_asm_elementwise(
        code, constraints, weights + values + sums, (gl.float32,) * len(sums), False, 1
    )
