"""A Hugging Face `config.json`, read without `transformers`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tiletune.autotune.suites.model_files import QUANTIZATION_FILE, config_file, read_object
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field

# Where a model that also sees or hears keeps its language model's settings.
_NESTS = ("text_config", "llm_config", "language_config", "thinker_config")
_DTYPES = ("dtype", "torch_dtype")


@dataclass(frozen=True)
class ModelConfig:
    """The settings of a language model, and the ways in which it is split over devices."""

    source: str
    settings: dict[str, Any]
    tp: int
    ep: int

    @classmethod
    def load(cls, model: str | Path, tp: int = 1, ep: int = 1) -> Self:
        """`model` is the file, its folder or a Hugging Face id."""
        tp, ep = Field("--tp", minimum=1).parse(tp), Field("--ep", minimum=1).parse(ep)
        file = config_file(model)
        settings = _language_model(read_object(file))
        beside = file.with_name(QUANTIZATION_FILE)
        if not settings.get("quantization_config") and file.name == "config.json" and beside.exists():
            settings["quantization_config"] = {"quant_method": "modelopt", **read_object(beside)}
        return cls(str(file if Path(model).exists() else model), settings, tp, ep)

    def size(self, name: str, default: int | None = None, minimum: int = 1) -> int:
        """Some files give a size once for each layer."""
        value = self.settings.get(name)
        if value is None:
            if default is None:
                raise InputError(f"{name} is missing")
            return default
        field = Field(name, minimum=minimum)
        sizes = sorted(
            {field.parse(one) for one in (value if isinstance(value, list) and value else [value])}
        )
        if len(sizes) > 1:
            raise InputError(
                f"{name} has more than one value ({sizes[0]}, {sizes[1]}): tune a copy of the file for each"
            )
        return sizes[0]

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.settings.get(name, default)
        return value is not None and Field(name, "bool").parse(value)

    def given(self, *names: str) -> list[str]:
        return [name for name in names if self.settings.get(name) is not None]

    def spelling(self, *names: str) -> str:
        """Which of a size's names this file uses, or the first. Where it uses several, they must agree."""
        first, *others = self.given(*names) or names[:1]
        for other in others:
            if (one := self.size(first, minimum=0)) != (another := self.size(other, minimum=0)):
                raise InputError(f"{first} is {one}, but {other} is {another}: remove the one that is wrong")
        return first

    def dtype(self) -> str:
        name = (self.given(*_DTYPES) or _DTYPES)[0]
        return Field(name, "dtype", choices=("bf16", "f16", "f32")).parse(self.settings.get(name) or "bf16")

    def over_tp(self, name: str, size: int | None = None) -> int:
        """One device's share of a setting, or of `size`, which follows from it."""
        return share(name, self.size(name) if size is None else size, f"--tp {self.tp}", self.tp)


def share(name: str, size: int, options: str, ways: int) -> int:
    if size % ways:
        raise InputError(f"{options} does not divide {name}, which is {size}")
    return size // ways


def _language_model(settings: dict[str, Any]) -> dict[str, Any]:
    """An inner model takes its dtype and quantisation from the outer one, unless it has its own."""
    while inner := next((settings[n] for n in _NESTS if isinstance(settings.get(n), dict)), None):
        inner = dict(inner)
        for names in (_DTYPES, ("quantization_config",), ("model_type",)):
            if not any(inner.get(name) for name in names):
                inner |= {name: settings[name] for name in names if name in settings}
        settings = inner
    if isinstance(ffn := settings.get("ffn_config"), dict):
        settings = ffn | {name: value for name, value in settings.items() if value is not None}
    return settings
