"""A Hugging Face `config.json`, read without `transformers`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tiletune.autotune.suites.files import read_text
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field


@dataclass(frozen=True)
class ModelConfig:
    """The settings of a model, and the ways in which it is split over devices."""

    path: Path
    settings: dict[str, Any]
    tp: int
    ep: int

    @classmethod
    def load(cls, path: Path, tp: int, ep: int) -> Self:
        file = path / "config.json" if path.is_dir() else path
        text = read_text(file, "model configuration")
        try:
            settings = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file} is not JSON: {error}") from None
        if not isinstance(settings, dict):
            raise InputError(f"{file} must hold one JSON object, a model's configuration")
        return cls(file, settings, tp, ep)

    def size(self, name: str, default: int | None = None, minimum: int = 1) -> int:
        value = self.settings.get(name)
        if value is not None:
            return Field(name, minimum=minimum).parse(value)
        if default is None:
            raise InputError(f"{name} is missing")
        return default

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.settings.get(name, default)
        return value is not None and Field(name, "bool").parse(value)

    def spelling(self, *names: str) -> str:
        """Which of a setting's names this file uses. Releases of `transformers` differ."""
        return next((name for name in names if self.settings.get(name) is not None), names[0])

    def over_tp(self, name: str, size: int | None = None) -> int:
        """One device's share of a setting, or of `size`, which follows from it."""
        return _share(name, self.size(name) if size is None else size, "--tp", self.tp)

    def over_ep(self, name: str) -> int:
        return _share(name, self.size(name), "--ep", self.ep)


def _share(name: str, size: int, option: str, ways: int) -> int:
    if size % ways:
        raise InputError(f"{option} {ways} does not divide {name}, which is {size}")
    return size // ways
