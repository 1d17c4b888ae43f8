"""A suite from the list of GEMMs that PyTorch's TunableOp writes.

A line reads `GemmTunableOp_BFloat16_TN,tn_4096_16_14336_ld_14336_14336_4096`. It describes a column-major
BLAS call, and torch gets the row-major C = A·B from such a call as Cᵀ = Bᵀ·Aᵀ. So the first letter and the
first size belong to our B and N, and the second to our A and M.
"""

import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tiletune.autotune.suites.table import MAX_TITLE_LINES
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import MAX_LIST

MOST_LENGTHS = 32
# The sides that a sequence's length can be: rows, a gradient's K, a decoding step's keys, attention's pairs.
_LENGTH_SIDES = (("m",), ("k",), ("n",), ("m", "n"), ("m", "k"), ("n", "k"))
_FIRST_LINE = re.compile(r"Validator,[A-Z_]+VERSION|[A-Z]+TunableOp_\w", re.IGNORECASE)
# No title has these: the list starts at the first line that does, even a damaged one.
_LIKE_A_GEMM = re.compile(r"[A-Z]TunableOp_|^Validator,|\b[NT]{2}[_,]\d+[_,]\d+[_,]\d", re.IGNORECASE)
_CELL = re.compile(r'[^,;|"\s]+')
_LINE = re.compile(
    r"(?P<op>[a-z]+)tunableop_(?P<dtype>[^,]+)_[nt]{2},"
    r"(?P<b>[nt])(?P<a>[nt])_(?P<n>\d{1,18})_(?P<m>\d{1,18})_(?P<k>\d{1,18})(?:_b_(?P<batch>\d{1,18}))?(?:[_,].*)?"
)
_DTYPES = {"bfloat16": "bf16", "half": "f16", "float": "f32", "tf32": "f32"}
_log = logging.getLogger("tiletune")


class _Gemm(NamedTuple):
    m: int
    n: int
    k: int
    dtype: str  # as TunableOp names it
    layout: str
    bias: bool
    batch: int  # 0 where it is not batched

    def row(self) -> dict[str, Any]:
        rows: dict[str, Any] = {"ms": [self.m] * self.batch} if self.batch else {"m": self.m}
        return {
            "kernel": "grouped_gemm" if self.batch else "gemm",
            **rows,
            "n": self.n,
            "k": self.k,
            "dtype": _DTYPES[self.dtype],
            "layout": self.layout,
            **({"tf32": True} if self.dtype == "tf32" else {}),
            **({"bias": True} if self.bias else {}),
        }


def recognises(text: str) -> bool:
    """Below a title only a whole GEMM counts, since a CSV suite may name its rows after TunableOp's."""
    lines = [line for _, line in itertools.islice(_lines(text), MAX_TITLE_LINES)]
    return any(_FIRST_LINE.match(line) for line in lines[:1]) or any(
        _LINE.fullmatch(line.lower()) for line in lines
    )


def rows(text: str, source: str, all_lengths: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Calls that differ only in their leading dimensions are one shape."""
    first_lines: dict[_Gemm, int] = {}
    skipped: list[str] = []
    for number, line in itertools.dropwhile(lambda line: not _LIKE_A_GEMM.search(line[1]), _lines(text)):
        if line.lower().startswith(("validator,", "#")):
            continue
        call = _LINE.fullmatch(line.lower())
        if call is None:
            raise InputError(f"{source} line {number}: not a GEMM as TunableOp writes them: {line[:80]!r}")
        if gemm := _gemm(call):
            first_lines.setdefault(gemm, number)
        else:
            skipped.append(f"line {number}, {line.partition(',')[0][:80]}")
    if skipped:
        _log.warning("%s: left out %d GEMMs that no kernel here runs (%s)", source, len(skipped), skipped[0])
    kept = set(first_lines)
    for sides in () if all_lengths else _LENGTH_SIDES:
        kept -= set(_between_lengths(kept, sides))
    if len(kept) < len(first_lines):
        _log.warning(
            "%s: kept %d of %d shapes, a spread of the lengths of each GEMM that has more than %d. "
            "The others get the nearest winner; --all-lengths keeps them all",
            *(source, len(kept), len(first_lines), MOST_LENGTHS),
        )
    for gemm, number in first_lines.items():
        if gemm in kept:
            yield f"{source} line {number}", gemm.row()


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not empty, as they were before any spreadsheet saved them."""
    for number, saved in enumerate(text.split("\n"), 1):
        if line := ",".join(_CELL.findall(saved)):
            yield number, line


def _gemm(call: re.Match[str]) -> _Gemm | None:
    batch = int(call["batch"] or 0)
    # A batch of row-major matrices is one tall matrix of equal groups; a batch of transposed ones is not.
    grouped = call["op"] == "gemmstridedbatched" and call["a"] == "n" and 0 < batch <= MAX_LIST
    if call["dtype"] not in _DTYPES or not (grouped or call["op"] in ("gemm", "gemmandbias")):
        return None
    m, n, k, layout = int(call["m"]), int(call["n"]), int(call["k"]), call["a"] + call["b"]
    return _Gemm(m, n, k, call["dtype"], layout, call["op"] == "gemmandbias", batch if grouped else 0)


def _between_lengths(gemms: Iterable[_Gemm], sides: tuple[str, ...]) -> Iterator[_Gemm]:
    """All but the shortest, and the longest up to each power of √2, of those that differ only in `sides`."""
    families: defaultdict[_Gemm, dict[int, _Gemm]] = defaultdict(dict)
    blank: dict[str, Any] = dict.fromkeys(sides, 0)
    for gemm in gemms:
        length, *others = {getattr(gemm, side) for side in sides}
        if not others:
            families[gemm._replace(**blank)][length] = gemm
    for by_length in families.values():
        if len(by_length) > MOST_LENGTHS:
            longest = {(length**2 - 1).bit_length(): length for length in sorted(by_length)}
            spread = {min(by_length), *longest.values()}
            yield from (gemm for length, gemm in by_length.items() if length not in spread)
