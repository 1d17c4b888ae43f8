"""Formats as shape fields. Free of torch."""

import functools
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from tiletune.autotune.values.dtypes import itemsize
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field

Block = tuple[int | None, int | None]
MXFP4_BLOCK = 32
MOST_BLOCK = 2**16

# A plain operand leaves its field out.
FORMAT = Field("format", "str", required=False)
A_FORMAT = Field("a_format", "str", required=False)

_NAMED_BLOCKS: dict[str, Block] = {"fp8_row": (1, None), "fp8_matrix": (None, None)}
_BLOCKS = re.compile(r"fp8_([1-9]\d{0,4}|all)x([1-9]\d{0,4}|all)")


class Format(NamedTuple):
    """`block` is what shares an FP8 scale: rows of A or of the weights [N,K], and places along K."""

    kind: Literal["plain", "fp8", "mxfp4"]
    block: Block = (None, None)

    def __str__(self) -> str:
        if self.kind != "fp8":
            return self.kind
        named = (name for name, block in _NAMED_BLOCKS.items() if block == self.block)
        return next(named, f"fp8_{self.block[0] or 'all'}x{self.block[1] or 'all'}")

    def transposed(self) -> "Format":
        return Format(self.kind, (self.block[1], self.block[0]))

    def bytes_of(self, rows: int, k: int, dtype: str) -> int:
        """A matrix's, with its scales. `dtype` is that of a plain one."""
        if self.kind == "fp8":
            down, across = count_blocks((rows, k), self.block)
            return rows * k + 4 * down * across
        return rows * k * 17 // MXFP4_BLOCK if self.kind == "mxfp4" else rows * k * itemsize(dtype)


PLAIN = Format("plain")
FP8_WEIGHTS, FP8_ROWS = Format("fp8", (128, 128)), Format("fp8", (1, 128))


def count_blocks(sides: tuple[int, ...], block: Block) -> tuple[int, ...]:
    return tuple(
        1 if size is None else (side + size - 1) // size for side, size in zip(sides, block, strict=True)
    )


@functools.lru_cache(256)
def parse_format(text: str | None, field: str = "format") -> Format:
    """A bare `fp8` has the usual blocks for its field."""
    name = (text or "plain").strip().lower()
    if name == "plain" or name == "mxfp4":
        return PLAIN if name == "plain" else Format("mxfp4")
    if name == "fp8":
        return FP8_ROWS if field == A_FORMAT.name else FP8_WEIGHTS
    if name in _NAMED_BLOCKS:
        return Format("fp8", _NAMED_BLOCKS[name])
    if found := _BLOCKS.fullmatch(name):
        rows, columns = (None if side == "all" else int(side) for side in found.groups())
        if max(rows or 0, columns or 0) <= MOST_BLOCK:
            return Format("fp8", (rows, columns))
    raise InputError(
        f"{field} must be plain, mxfp4, fp8_row, fp8_matrix or blocks such as fp8_128x128, not {text!r}"
    )


def formats_in(shape: Mapping[str, Any]) -> tuple[Format, Format]:
    """Those of the rows and of the weights."""
    return parse_format(shape.get("a_format"), "a_format"), parse_format(shape.get("format"))


def format_fields(**formats: Format) -> dict[str, str]:
    return {field: str(given) for field, given in formats.items() if given != PLAIN}


def check_mxfp4(dtype: str, name: str, blocked_side: int) -> None:
    if itemsize(dtype) != 2:
        raise InputError(f"MXFP4 weights take rows of bf16 or f16, not {dtype}")
    if blocked_side % MXFP4_BLOCK:
        raise InputError(f"{name} is {blocked_side}; for MXFP4 it must be a multiple of {MXFP4_BLOCK}")
