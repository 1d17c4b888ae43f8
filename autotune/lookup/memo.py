"""Bounded dictionaries for what a call has looked up before."""

import weakref
from collections.abc import Hashable
from typing import Any, TypeVar

V = TypeVar("V")
MAX_ENTRIES = 8192
_memos: weakref.WeakValueDictionary[int, "Memo[Any]"] = weakref.WeakValueDictionary()


class Memo(dict[Hashable, V]):
    """Read it as a plain dict. When full it starts again, which needs no lock and costs a hit nothing."""

    def __init__(self) -> None:
        super().__init__()
        _memos[id(self)] = self

    def keep(self, key: Hashable, value: V) -> V:
        if len(self) >= MAX_ENTRIES:
            self.clear()
        self[key] = value
        return value


def forget_all() -> None:
    """Empty every memo, because the winners have changed."""
    for memo in list(_memos.values()):
        memo.clear()
