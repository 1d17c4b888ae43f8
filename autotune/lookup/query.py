"""What a running kernel asks."""

from collections.abc import Callable
from dataclasses import dataclass

from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.records import Environment
from tiletune.autotune.values.schema import Schema


@dataclass(frozen=True)
class Query:
    """A call has a `shape` where its kernel has a `key`, and a `signature` where it has none.

    `version` reads the kernel's source the first time, so it is called only when there is a winner to judge.
    """

    schema: Schema
    version: Callable[[], str]
    device: str
    environment: Environment
    shape: Shape | None = None
    signature: str | None = None
