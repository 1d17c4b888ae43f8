"""One field of a shape, and how its value is read from text or JSON."""

import math
import operator
import re
from dataclasses import dataclass
from typing import Any, Literal

from tiletune.autotune.values.dtypes import dtype_name
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import spell

Kind = Literal["int", "float", "bool", "str", "dtype", "ints", "any"]
MAX_INT = 2**63 - 1
MAX_LIST = 16_384
MAX_TEXT = 256
_WANTED = {
    "int": "a whole number",
    "float": "a finite number",
    "bool": "true or false",
    "str": f"a text of at most {MAX_TEXT} printable characters",
    "dtype": "a dtype such as bf16, f16 or f32",
    "ints": f"1 to {MAX_LIST} whole numbers with commas between them",
    "any": "a number, true, false or a short text",
}
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3}){1,6}")
# Nobody writes an item of a list as 024, so these digits go with those before the comma.
_ZERO_GROUP = re.compile(r"(?<![\w.])[1-9]\d{0,2}(?:,0\d\d){1,6}(?![\w.])")


@dataclass(frozen=True)
class Field:
    """`required=False` with no default leaves the field out unless given, or filled by `Schema.complete`.

    A `hidden` field is one that a call cannot see, such as row counts that stay on the device.
    """

    name: str
    kind: Kind = "int"
    default: Any = None
    required: bool = True
    choices: tuple[Any, ...] = ()
    minimum: int | None = 0
    maximum: int = MAX_INT
    hidden: bool = False

    def parse(self, raw: Any) -> Any:
        if isinstance(raw, str) and self.kind == "int" and _GROUPED.fullmatch(raw.strip()):
            plain = raw.strip().replace(",", "")
            raise InputError(
                f"{self.name} must be one whole number, without thousands separators: write {plain}"
            )
        if isinstance(raw, str) and self.kind in ("ints", "any"):
            _refuse_zero_group(self.name, raw)
        try:
            value = read(self.kind, raw.strip().lower() if self.choices and isinstance(raw, str) else raw)
        except (TypeError, ValueError, OverflowError):
            wanted = f"one of {', '.join(map(spell, self.choices))}" if self.choices else _WANTED[self.kind]
            raise InputError(f"{self.name} must be {wanted}, not {spell(raw)[:80]!r}") from None
        if self.choices and value not in self.choices:
            raise InputError(
                f"{self.name} must be one of {', '.join(map(spell, self.choices))}, not {value!r}"
            )
        for number in value if isinstance(value, tuple) else (value,):
            if type(number) is int and self.minimum is not None and number < self.minimum:
                limit = "cannot be negative" if self.minimum == 0 else f"must be at least {self.minimum}"
                raise InputError(f"{self.name} {limit}, got {number}")
            if type(number) is int and abs(number) > self.maximum:
                raise InputError(f"{self.name} is too large: the limit is {self.maximum}")
        return value


def as_typed(name: str, text: str) -> str:
    """`text` from a person, who may have put a thousands separator where a comma parts the items of a list.

    Programs spell the list of 8 and 192 as 8,192, so only from a person is a power of two in doubt.
    """
    if _GROUPED.fullmatch(text) and int(text.replace(",", "")).bit_count() == 1:
        items = ",".join(str(int(item)) for item in text.split(","))
        raise _ambiguous(name, text, f"[{items}]" if items == text else items)
    _refuse_zero_group(name, text)
    return text


def _refuse_zero_group(name: str, text: str) -> None:
    if found := _ZERO_GROUP.search(text):
        raise _ambiguous(name, found[0], ",".join(str(int(item)) for item in found[0].split(",")))


def _ambiguous(name: str, text: str, as_list: str) -> InputError:
    return InputError(
        f"{name}: the comma in {text} may be a thousands separator. "
        f"Write {text.replace(',', '')} for one number, or {as_list} for a list"
    )


def list_items(text: str) -> list[str]:
    return [item.strip() for item in text.strip("[]() ").removesuffix(",").split(",")]


def kind_of(value: Any) -> Kind:
    """The kind of field or knob that holds values like this one."""
    kinds: dict[type, Kind] = {
        bool: "bool",
        int: "int",
        float: "float",
        str: "str",
        tuple: "ints",
        list: "ints",
    }
    return kinds.get(type(value), "any")


def read(kind: Kind, raw: Any) -> Any:
    """`raw`, a text or a JSON value, as a value of `kind`. Raises ValueError or TypeError."""
    if kind == "any":
        return _guess(raw)
    if kind == "dtype":
        return dtype_name(raw)
    if kind == "bool":
        return bool(("false", "true", "0", "1").index(str(raw).strip().lower()) % 2)
    if kind == "ints":
        items = list_items(raw) if isinstance(raw, str) else raw
        items = items if isinstance(items, list | tuple) else [items]
        if not 0 < len(items) <= MAX_LIST:
            raise ValueError(raw)
        return tuple(read("int", item) for item in items)
    if isinstance(raw, bool):
        raise TypeError(raw)
    if kind == "int":
        whole = isinstance(raw, str) or (isinstance(raw, float) and raw.is_integer())
        return int(raw) if whole else operator.index(raw)
    if kind == "float" and math.isfinite(float(raw)):
        return float(raw)
    if kind == "str" and isinstance(raw, str) and len(raw) <= MAX_TEXT and raw.isprintable():
        return raw
    raise ValueError(raw)


def _guess(raw: Any) -> Any:
    if not isinstance(raw, str):
        return None if raw is None else read("str" if kind_of(raw) == "any" else kind_of(raw), raw)
    if raw.strip().lower() in ("true", "false"):
        return read("bool", raw)
    kinds: tuple[Kind, ...] = ("int", "float", "ints")
    for kind in kinds:
        try:
            return read(kind, raw)
        except ValueError:
            continue
    return read("str", raw)
