"""A suite from the list of GEMMs that PyTorch's TunableOp writes.

A line reads `GemmTunableOp_BFloat16_TN,tn_4096_16_14336_ld_14336_14336_4096`. It describes a column-major
BLAS call, and torch gets the row-major C = A·B from such a call as Cᵀ = Bᵀ·Aᵀ. So the first letter and the
first size belong to our B and N, and the second to our A and M.
"""

import logging
import re
from collections.abc import Iterator
from typing import Any

from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import MAX_LIST
from tiletune.autotune.values.mappings import Frozen

_FIRST_LINE = re.compile(r'[\s"]*(?:Validator\W+[A-Z_]+VERSION|[A-Za-z]+TunableOp_\w)')
_CELL = re.compile(r'[^,;"\s]+')
_LINE = re.compile(
    r"(?P<op>[A-Za-z]+)TunableOp_(?P<dtype>[^,]+)_[NT]{2},"
    r"(?P<b>[nt])(?P<a>[nt])_(?P<n>\d{1,18})_(?P<m>\d{1,18})_(?P<k>\d{1,18})(?:_B_(?P<batch>\d{1,18}))?(?:[_,].*)?"
)
_DTYPES = {"BFloat16": "bf16", "Half": "f16", "float": "f32", "tf32": "f32"}
_log = logging.getLogger("tiletune")


def recognises(text: str) -> bool:
    return _FIRST_LINE.match(text) is not None


def rows(text: str, source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Calls that differ only in their leading dimensions are one shape."""
    seen: set[Frozen] = set()
    skipped: list[str] = []
    for number, saved in enumerate(text.split("\n"), 1):
        line = ",".join(_CELL.findall(saved))  # it may have been through a spreadsheet
        if not line or line.startswith("Validator,"):
            continue
        place = f"{source} line {number}"
        call = _LINE.fullmatch(line)
        if call is None:
            raise InputError(f"{place}: not a GEMM as TunableOp writes them: {line[:80]!r}")
        row = _row(call)
        if row is None:
            skipped.append(f"line {number}, {line.partition(',')[0][:80]}")
        elif Frozen(row) not in seen:
            seen.add(Frozen(row))
            yield place, row
    if skipped:
        _log.warning("%s: left out %d GEMMs that no kernel here runs (%s)", source, len(skipped), skipped[0])


def _row(call: re.Match[str]) -> dict[str, Any] | None:
    if call["dtype"] not in _DTYPES:
        return None
    m, batch = int(call["m"]), int(call["batch"] or 0)
    common = {
        "n": int(call["n"]),
        "k": int(call["k"]),
        "dtype": _DTYPES[call["dtype"]],
        "layout": call["a"] + call["b"],
        **({"tf32": True} if call["dtype"] == "tf32" else {}),
    }
    if call["op"] == "Gemm":
        return {"kernel": "gemm", "m": m, **common}
    if call["op"] == "GemmAndBias":
        return {"kernel": "gemm", "m": m, **common, "bias": True}
    # A batch of row-major matrices is one tall matrix of equal groups; a batch of transposed ones is not.
    if call["op"] == "GemmStridedBatched" and call["a"] == "n" and 0 < batch <= MAX_LIST:
        return {"kernel": "grouped_gemm", "ms": [m] * batch, **common}
    return None
