"""A model's operations in the formats that its checkpoint has, as far as the built-in kernels run those."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tiletune.autotune.suites.architectures import Operation
from tiletune.autotune.suites.model_config import ModelConfig
from tiletune.autotune.suites.module_names import EXPERTS
from tiletune.autotune.suites.quantization import Quantization, formats_of

_MXFP4_BLOCK = 32
_SMALLEST_CUT = 32  # of a block of FP8 scales, as in vLLM


def in_formats(config: ModelConfig, operations: Sequence[Operation]) -> tuple[list[Operation], list[str]]:
    """Also what the user should know. A row that only some layers have quantised comes in both forms."""
    found, notes, plain = [], list[str](), defaultdict[str, list[str]](list)
    formats = {module: formats_of(config, module) for module in {o.module for o in operations} if module}
    for operation in operations:
        for index, given in enumerate(formats.get(operation.module or "", (None,))):
            fields = {} if given is None else _fields(config, operation, given, operations, notes)
            if fields is None:
                plain[str(given)].append(operation.name)
            name = operation.name + "_plain" * index
            found.append(replace(operation, name=name, fields=operation.fields | (fields or {})))
    notes += [
        f"the built-in kernels do not run {given} here, so these are tuned in {config.dtype()}: "
        + ", ".join(names)
        for given, names in plain.items()
    ]
    return found, list(dict.fromkeys(notes))


def _fields(
    config: ModelConfig,
    operation: Operation,
    given: Quantization,
    others: Sequence[Operation],
    notes: list[str],
) -> dict[str, Any] | None:
    """None where no kernel runs the format."""
    sides = {other.name: other.fields for other in others if other.module == operation.module == EXPERTS}
    width = sides["experts_down"]["k"] if sides else 0
    is_gated = bool(sides) and sides["experts_up"]["n"] > width
    if given.weights == "mxfp4":
        return _mxfp4(config, operation, width, notes)
    if given.weights != "fp8" or given.scales is None:
        return None
    block = given.block
    if block and config.tp > config.ep and any(width % side for side in block):
        if (side := math.gcd(*block, width)) < _SMALLEST_CUT:
            return None
        notes.append(
            f"the experts' blocks of scales are cut to {side}×{side}, to divide their width of {width}"
        )
        block = side, side
    usual = (
        f"fp8_{block[0]}x{block[1]}" if block else "fp8_row" if given.scales == "channel" else "fp8_matrix"
    )
    # The gate and the up matrix each keep their own scale.
    first = f"fp8_{width}xall" if given.scales == "tensor" and is_gated else usual
    quantizes = given.activations == "fp8"
    if operation.kernel == "experts":
        return {"format": first, "down_format": usual, "quantize_rows": quantizes}
    fields = {"format": first if operation.name == "experts_up" else usual}
    rows = f"fp8_1x{block[1]}" if block else "fp8_row"
    return fields | ({"a_format": rows, "dtype": "bf16", "out_dtype": config.dtype()} if quantizes else {})


def _mxfp4(config: ModelConfig, operation: Operation, width: int, notes: list[str]) -> dict[str, Any]:
    fields = {"format": "mxfp4", "layout": "nt", "dtype": "f16" if config.dtype() == "f16" else "bf16"}
    if not (padding := -width % _MXFP4_BLOCK):
        return fields
    padded = width + padding
    notes.append(f"the experts' width of {width} is padded to {padded}, for whole blocks of MXFP4")
    side = {"experts": "width", "experts_up": "n", "experts_down": "k"}[operation.name]
    return fields | {side: operation.fields[side] // width * padded}
