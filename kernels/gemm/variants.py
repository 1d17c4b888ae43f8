"""From a configuration and the tensors' strides to a kernel's compile-time choices."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.checks import check_power_of_two
from tiletune.kernels.epilogue.arguments import Factor, activation_name
from tiletune.kernels.gemm.arguments import Call
from tiletune.kernels.gemm.counters import zeroed_counters
from tiletune.kernels.gemm.device.variant import Variant
from tiletune.kernels.gemm.schema import MAX_SPLIT, MOST_ROWWISE_COLUMNS, SCHEDULES

_VECTOR_BYTES = 16
_MOST_STAGES, _MOST_BAND = 16, 64
_BLOCKS = dict.fromkeys(("block_m", "block_n", "block_k"), (16, 256))
_ROWWISE_BLOCKS = {"block_n": (1, MOST_ROWWISE_COLUMNS), "block_k": (16, 8192)}


def check_knobs(knobs: Mapping[str, Any]) -> None:
    schedule = knobs.get("schedule", "tiled")
    if schedule not in SCHEDULES:
        raise InputError(f"config: schedule must be one of {', '.join(SCHEDULES)}, not {schedule!r}")
    for knob, limits in (_ROWWISE_BLOCKS if schedule == "rowwise" else _BLOCKS).items():
        check_power_of_two(knob, knobs[knob], *limits)
    check_power_of_two("num_warps", knobs["num_warps"], 1, 16)
    check_power_of_two("band", knobs["band"], 1, _MOST_BAND)
    for knob, most in (("split_k", MAX_SPLIT), ("num_stages", _MOST_STAGES)):
        if not 1 <= knobs[knob] <= most:
            raise InputError(f"config: {knob} must be from 1 to {most}, not {knobs[knob]}")


def unit_dimension(tensors: Sequence[torch.Tensor], preferred: int) -> int:
    """Which of the last two dimensions has stride 1 in all `tensors`: 0, 1, or -1 for neither."""
    for unit in (preferred, 1 - preferred):
        if all(t.ndim >= 2 - unit and 1 in (t.stride(unit - 2), t.shape[unit - 2]) for t in tensors):
            return unit
    return -1


def rows_are_aligned(tensor: torch.Tensor, unit: int) -> bool:
    """Whether every run along the unit dimension starts on a 16-byte boundary."""
    others = (stride for i, stride in enumerate(tensor.stride(), -tensor.ndim) if i != unit - 2)
    offsets = (tensor.data_ptr(), *(stride * tensor.itemsize for stride in others))
    return unit >= 0 and all(offset % _VECTOR_BYTES == 0 for offset in offsets)


def _alignment(tensors: Sequence[torch.Tensor], unit: int) -> int:
    count = _VECTOR_BYTES // min(tensor.itemsize for tensor in tensors)
    lengths: Iterable[int] = (size for t in tensors for size in (t.shape[unit - 2], *t.stride()) if size != 1)
    whole = unit >= 0 and all(t.shape[unit - 2] > 1 for t in tensors) and all(x % count == 0 for x in lengths)
    return count if whole and all(rows_are_aligned(tensor, unit) for tensor in tensors) else 1


def _pieces(split_k: int) -> int:
    """Few values, so that splits share compiles."""
    return max(pieces for pieces in (0, 2, 4, 16) if pieces <= split_k)


def make_variant(calls: Sequence[Call], knobs: Mapping[str, Any], groups: int, split_k: int) -> Variant:
    """Every call has its `out` by now."""
    a, b = [call.a for call in calls], [call.b for call in calls]
    results = [t for call in calls for t in (call.out, call.read_source, call.bias) if t is not None]
    a_unit, b_unit = unit_dimension(a, 1), unit_dimension(b, 0)
    out_unit = 1 if unit_dimension(results, 1) == 1 else -1
    # Few sizes, so that shapes share compiles.
    most_groups = 0 if groups == 0 else 32 if groups <= 32 else max(128, 1 << (groups - 1).bit_length())
    return Variant(
        block_m=knobs["block_m"],
        block_n=knobs["block_n"],
        block_k=knobs["block_k"],
        stages=knobs["num_stages"],
        swap=knobs["swap"],
        pieces=_pieces(split_k),
        schedule=knobs.get("schedule", "tiled"),
        a_unit=a_unit,
        b_unit=b_unit,
        out_unit=out_unit,
        a_align=_alignment(a, a_unit),
        b_align=_alignment(b, b_unit),
        out_align=_alignment(results, out_unit),
        groups=most_groups,
        lanes=max(32, most_groups // 8),  # within one warp, a search needs no barrier
        tf32=calls[0].uses_tf32,
        activation=activation_name(calls[0].activation),
        has_source=calls[0].read_source is not None,
        has_bias=calls[0].bias is not None,
        alpha_in_memory=isinstance(calls[0].alpha, torch.Tensor),
        beta_in_memory=isinstance(calls[0].beta, torch.Tensor),
    )


def epilogue_arguments(call: Call, out: Any, pointer: Callable[[Any], Any] = lambda t: t) -> tuple[Any, ...]:
    """The output, the source, the bias, alpha and beta, as every kernel takes them."""
    _, _, _, bias, source, alpha, beta, _, _, _, _ = call
    return (
        out,
        out if source is None or call.read_source is None else pointer(source),
        out if bias is None else pointer(bias),
        alpha if type(alpha) is float else _factor(alpha),
        beta if type(beta) is float else _factor(beta),
    )


def _factor(factor: Factor) -> Factor:
    return factor if isinstance(factor, torch.Tensor) else float(factor)


def factor_stride(factor: Factor) -> int:
    return factor.stride(0) if isinstance(factor, torch.Tensor) and factor.numel() > 1 else 0


def split_scratch(like: torch.Tensor, tiles: int, slices: int, variant: Variant) -> tuple[Any, Any]:
    """Partial sums, each written before it is read, and counters."""
    if not variant.pieces:
        return None, None
    return partial_sums(like, slices, variant), zeroed_counters(tiles, like.device)


def partial_sums(like: torch.Tensor, slices: int, variant: Variant) -> torch.Tensor:
    return like.new_empty(slices * variant.block_m * variant.block_n, dtype=torch.float32)
