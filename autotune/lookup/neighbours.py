"""How far apart two shapes are, and finding the closest of many."""

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.schema import Schema

Point = tuple[float, ...]
# Points are searched in single precision; distances closer than this are a tie.
TIE = 1e-4
# Unlike any text or boolean that a field may hold in a number's place.
_POSITIVE, _NEGATIVE, _ZERO = object(), object(), object()


class FieldRoles:
    """Which fields of a kernel's shapes a call can see, and which of those a nearest match may vary."""

    def __init__(self, schema: Schema) -> None:
        self.names = frozenset(f.name for f in schema.fields)
        self.hidden = frozenset(f.name for f in schema.fields if f.hidden)
        # A shape that was stored before a field was added has that field's default.
        self.defaults = {f.name: f.default for f in schema.fields if f.default is not None}
        visible = sorted(self.names - self.hidden)
        self.varying = tuple(name for name in visible if name in schema.nearest)
        self.fixed = tuple(name for name in visible if name not in schema.nearest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FieldRoles) and vars(self) == vars(other)

    def visible(self, shape: Shape) -> Hashable:
        """Equal for shapes that a call cannot tell apart."""
        return *self._values(shape, self.varying), *self._fixed(shape)

    def locate(self, shape: Shape) -> tuple[Hashable, Point]:
        """A region, which a nearest match never leaves, and the shape's place in it, in powers of two."""
        region, point = self._fixed(shape), list[float]()
        for value in self._values(shape, self.varying):
            if type(value) not in (int, float, tuple):
                region.append(value)
                continue
            for size in _sizes(value):
                # No ratio leads to zero or across it, so a sign must match as a dtype does.
                region.append(_POSITIVE if size > 0 else _NEGATIVE if size else _ZERO)
                point.append(math.log2(abs(size)) if size else 0.0)
        return tuple(region), tuple(point)

    def _values(self, shape: Shape, names: tuple[str, ...]) -> list[Any]:
        return list(map(shape.get, names, map(self.defaults.get, names)))

    def _fixed(self, shape: Shape) -> list[Any]:
        values = self._values(shape, self.fixed)
        if not self.names.issuperset(shape):  # tuned when the kernel had other fields
            values += sorted((name, shape[name]) for name in shape.keys() - self.names)
        return values


def _sizes(value: Any) -> tuple[float, ...]:
    return (len(value), sum(value)) if isinstance(value, tuple) else (value,)


def apart(a: Point, b: Point) -> float:
    return math.fsum(abs(x - y) for x, y in zip(a, b, strict=True))


class Region:
    """The points of one region, each with a label."""

    def __init__(self, dimensions: int) -> None:
        self._labels: list[Hashable] = []
        # One row a dimension, so that numpy's inner loops run along the long axis.
        self._points = np.empty((dimensions, 4), np.float32)

    def add(self, label: Hashable, point: Point) -> None:
        if len(self._labels) == self._points.shape[1]:
            self._points = np.hstack([self._points, np.empty_like(self._points)])
        self._points[:, len(self._labels)] = point
        self._labels.append(label)

    def rings(self, point: Point, limit: float) -> Iterator[list[Hashable]]:
        """The labels within `limit`, nearest first; those equally far come together."""
        gaps = self._points[:, : len(self._labels)] - np.array(point, np.float32)[:, None]
        distances = np.abs(gaps, out=gaps).sum(axis=0)
        least = distances[distances.argmin()]
        if least > limit + TIE:
            return
        # The nearest is nearly always legal, so the others are sorted only when it is not.
        first = distances <= least + TIE
        yield [self._labels[i] for i in first.nonzero()[0].tolist()]
        rest = (~first & (distances <= limit + TIE)).nonzero()[0]
        rest = rest[distances[rest].argsort()]
        steps = (np.diff(distances[rest], prepend=least) > TIE).cumsum()
        for _, ring in itertools.groupby(zip(steps.tolist(), rest.tolist(), strict=True), lambda p: p[0]):
            yield [self._labels[i] for _, i in ring]
