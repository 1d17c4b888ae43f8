"""What a kernel may assume of its tensors' strides."""

from collections.abc import Iterable, Sequence

import torch

_VECTOR_BYTES = 16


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


def alignment(tensors: Sequence[torch.Tensor], unit: int) -> int:
    """How many elements an access may take at once."""
    count = _VECTOR_BYTES // min(tensor.itemsize for tensor in tensors)
    lengths: Iterable[int] = (size for t in tensors for size in (t.shape[unit - 2], *t.stride()) if size != 1)
    whole = unit >= 0 and all(t.shape[unit - 2] > 1 for t in tensors) and all(x % count == 0 for x in lengths)
    return count if whole and all(rows_are_aligned(tensor, unit) for tensor in tensors) else 1
