"""Shapes and configurations: small immutable mappings with one canonical text."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self


def digest(*parts: str) -> str:
    """A short, stable name for some texts."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]


def spell(value: Any) -> str:
    """A value as it is typed on the command line."""
    if isinstance(value, tuple | list):
        return ",".join(map(spell, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


class Frozen(dict[str, Any]):
    """A hashable dict of numbers, booleans, strings, None and tuples of those."""

    __slots__ = ("_hash",)
    _hash: int

    def __init__(self, items: Mapping[str, Any] | Iterable[tuple[str, Any]] = (), /, **more: Any) -> None:
        super().__init__(items, **more)
        try:
            self._hash = hash(frozenset(self.items()))
        except TypeError:  # few hold a list, and looking for one costs more than the rest
            super().update({name: tuple(v) for name, v in self.items() if isinstance(v, list)})
            self._hash = hash(frozenset(self.items()))

    def __hash__(self) -> int:  # type: ignore[override]
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return type(self), (dict(self),)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be changed; copy it with dict()")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def replace(self, changes: Mapping[str, Any]) -> Self:
        return type(self)({**self, **changes})

    def to_json(self) -> str:
        """The same text for equal mappings, whatever their order."""
        return json.dumps(self, sort_keys=True, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(json.loads(text))

    def __str__(self) -> str:
        return " ".join(f"{name}={spell(value)}" for name, value in self.items())


class Shape(Frozen):
    """A problem: field to value. `Schema.parse` makes them."""

    __slots__ = ()


class Config(Frozen):
    """One way to run a kernel: knob to value."""

    __slots__ = ()

    def is_among(self, allowed: Mapping[str, Sequence[Any]]) -> bool:
        """Whether each knob that `allowed` names has one of its values."""
        return all(self.get(knob) in values for knob, values in allowed.items())
