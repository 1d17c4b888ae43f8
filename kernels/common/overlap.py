"""Whether a tensor that a kernel writes shares a byte with another argument, or with itself.

Slices that only interleave, as those of a fused QKV buffer do, share none. Whether two strided tensors meet
is a bounded Diophantine equation, which numpy solves exactly. The rest of this file keeps most pairs from
getting that far.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tiletune.autotune.values.errors import InputError

_SOLVER_STEPS = 100_000  # a few milliseconds; slices of one buffer take a handful
_PERIODS_TRIED = 4
_STEPS_FOR_EACH_TENSOR, _SPARE_STEPS = 16, 20_000


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    itemsize: int

    def span(self, period: int = 0) -> int:
        """Bytes from the first to past the last. Dimensions that step by whole periods are left out."""
        steps = zip(self.shape, self.strides, strict=True)
        return self.itemsize * (
            1 + sum((size - 1) * step for size, step in steps if not period or step * self.itemsize % period)
        )


class Access(NamedTuple):
    """A kernel's use of one argument, which is not empty."""

    name: str
    address: int
    layout: Layout
    writes: bool


def access(name: str, tensor: Tensor, writes: bool = False) -> Access:
    return Access(name, tensor.data_ptr(), _layout(tensor), writes)


def check_distinct_elements(name: str, tensor: Tensor) -> None:
    if not tensor.is_contiguous() and (meets := _meets_itself(_layout(tensor))) is not False:
        verdict = "some of its elements share memory" if meets else "its strides are too tangled to check"
        raise InputError(f"{name} is written to, but {verdict} (its strides are {list(tensor.stride())})")


def check_pair_apart(written_name: str, written: Tensor, name: str, other: Tensor) -> None:
    """Tensors that lie one after the other cost two addresses and a length."""
    gap = other.data_ptr() - written.data_ptr()
    first = written if gap >= 0 else other
    span = first.nbytes if first.is_contiguous() else _span(first.shape, first.stride(), first.itemsize)
    if abs(gap) < span and written.numel() and other.numel():
        _refuse_meeting(written_name, name, _meet(_layout(written), _layout(other), gap))


def check_all_apart(accesses: Sequence[Access]) -> None:
    """No write may meet another access.

    Groups are cut at the gaps between addresses, or between addresses modulo a stride, which parts the column
    slices of a matrix. Only what cannot be cut is compared in pairs, and the steps allowed are linear.
    """
    writes = [one for one in accesses if one.writes]
    reads = {(one.address, one.layout): one for one in reversed(accesses) if not one.writes}
    groups = [[*writes, *reads.values()]]
    steps_left = _SPARE_STEPS + _STEPS_FOR_EACH_TENSOR * len(accesses)
    while groups:
        group = groups.pop()
        writes = [one for one in group if one.writes]
        if len(group) == 1 or not writes:
            continue
        parts = next((parts for period in _periods(group) if len(parts := _cut(group, period)) > 1), [])
        groups += parts
        steps_left -= len(group)
        for written, other in itertools.islice(_pairs(writes, group), 0 if parts else max(steps_left + 1, 0)):
            steps_left -= 1
            gap = other.address - written.address
            _refuse_meeting(written.name, other.name, _meet(written.layout, other.layout, gap))
        if steps_left < 0:
            _refuse_meeting(writes[0].name, "the tensors around it", None)


def _refuse_meeting(written_name: str, name: str, meets: bool | None) -> None:
    if meets:
        raise InputError(f"{written_name} overlaps {name} in memory, and is written to")
    if meets is None:
        raise InputError(
            f"{written_name} is too tangled with {name} in memory to rule out an overlap: "
            "give it memory of its own"
        )


def _pairs(writes: list[Access], group: list[Access]) -> Iterator[tuple[Access, Access]]:
    reads = [one for one in group if not one.writes]
    for place, written in enumerate(writes):
        for other in (*writes[:place], *reads):
            yield written, other


def _periods(group: list[Access]) -> Iterator[int]:
    """0 for plain addresses, and then the commonest strides, in bytes."""
    yield 0
    counts = Counter(
        step * one.layout.itemsize
        for one in group
        for size, step in zip(one.layout.shape, one.layout.strides, strict=True)
        if size > 1 and step > 1
    )
    yield from (period for period, _ in counts.most_common(_PERIODS_TRIED))


def _cut(group: list[Access], period: int) -> list[list[Access]]:
    """Parts between which no address is shared, modulo `period` unless that is 0."""

    def start(one: Access) -> int:
        return one.address % period if period else one.address

    parts: list[list[Access]] = []
    end = -1
    for one in sorted(group, key=start):
        if start(one) >= end:
            parts.append([])
        parts[-1].append(one)
        end = max(end, start(one) + one.layout.span(period))
    if period:  # the last part may run past the period's end, into the first ones
        wrapped = sum(start(part[0]) < end - period for part in parts[:-1])
        parts[-1] += [one for part in parts[:wrapped] for one in part]
        del parts[:wrapped]
    return parts


def _layout(tensor: Tensor) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.itemsize)


@functools.lru_cache(maxsize=4096)
def _span(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    return Layout(shape, strides, itemsize).span()


@functools.lru_cache(maxsize=4096)
def _meet(first: Layout, second: Layout, gap: int) -> bool | None:
    """`second` starts `gap` bytes after `first`. None: the solver gave up."""
    origin = 1 << 60
    try:
        return np.shares_memory(_array(first, origin), _array(second, origin + gap), _SOLVER_STEPS)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return None


@functools.lru_cache(maxsize=4096)
def _meets_itself(layout: Layout) -> bool | None:
    """Two indices first differ in some dimension, so its first slice is held against the later ones."""
    shape, strides, itemsize = layout
    for dim, size in enumerate(shape):
        if size > 1:
            first = Layout(shape[dim + 1 :], strides[dim + 1 :], itemsize)
            later = Layout((size - 1, *first.shape), strides[dim:], itemsize)
            if (meets := _meet(first, later, strides[dim] * itemsize)) is not False:
                return meets
    return False


def _array(layout: Layout, address: int) -> np.ndarray:
    """An array with this layout, over memory that is not there: only its addresses may be used."""
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{layout.itemsize}",
        "shape": tuple(layout.shape),
        "strides": tuple(step * layout.itemsize for step in layout.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
