"""How figures are written on a page."""

import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from tiletune.autotune.values.mappings import digest
from tiletune.autotune.values.mappings import spell as spell
from tiletune.autotune.values.records import Environment, now
from tiletune.autotune.values.schema import Schema

NOTHING = "–"
_LONGEST_VALUE = 40
_START_SHOWN = 14
_PREFIXES = (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1.0))
_AGES = (("d", 86_400), ("h", 3_600), ("min", 60))


def digits(value: float) -> str:
    """Three significant digits, or all those before the point."""
    places = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(places, 0)}f}"


def latency(us: float | None) -> str:
    if us is None:
        return NOTHING
    return f"{digits(us)} µs" if us < 1e4 else f"{digits(us / 1e3)} ms"


def times(ratio: float | None) -> str:
    if ratio is None:
        return NOTHING
    return f"{ratio:.1g}×" if ratio < 0.01 else f"{ratio:,.{2 if ratio < 10 else 1}f}×"


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.1%}"


def error(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.1e}" if share else "0"


def prefix(value: float) -> tuple[str, float]:
    """The SI prefix that suits a value, and what it stands for."""
    return next((pair for pair in _PREFIXES if value >= pair[1]), _PREFIXES[-1])


def rate(amount: float | None, us: float | None, unit: str) -> str:
    if not amount or not us:
        return NOTHING
    letter, scale = prefix(per_s := amount / us * 1e6)
    return f"{digits(per_s / scale)} {letter}{unit}/s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def moment(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S} UTC"


def age(at: datetime) -> str:
    seconds = (now() - at).total_seconds()
    return next((f"{int(seconds // size)} {unit} ago" for unit, size in _AGES if seconds >= size), "just now")


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def environment(of: Environment) -> str:
    parts = {"Triton": of.triton, "torch": of.torch, "driver": of.driver}
    return ", ".join(f"{name} {version}" for name, version in parts.items() if version)


def versions(of: Environment, kernel_version: str) -> str:
    return f"{environment(of)}, version {kernel_version[:7]}"


def short(value: Any) -> str:
    """A list of row counts can run to thousands of characters. A digest parts those that start alike."""
    if len(text := spell(value)) <= _LONGEST_VALUE:
        return text
    if not isinstance(value, tuple | list):
        return f"{text[: _LONGEST_VALUE - 6]}…#{digest(text)[:4]}"
    start = text[:_START_SHOWN].rpartition(",")[0]
    return f"{start},… ({min(value)} to {max(value)}, #{digest(text)[:4]})"


def words(mapping: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={short(value)}" for name, value in mapping.items())


def brief(shape: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """The fields that tell a shape from others: those not at their defaults, the hidden ones last."""
    defaults = {field.name: field.default for field in schema.fields}
    hidden = {field.name for field in schema.fields if field.hidden}
    pairs = sorted(shape.items(), key=lambda pair: pair[0] in hidden)
    kept = {name: value for name, value in pairs if name not in defaults or defaults[name] != value}
    if kept.get("out_dtype") == shape.get("dtype"):
        kept.pop("out_dtype", None)
    return kept or dict(shape)


def in_order(config: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """Knobs are stored sorted by name, and read better as the kernel declares them."""
    return {knob: config[knob] for knob in schema.space if knob in config} | dict(config)
