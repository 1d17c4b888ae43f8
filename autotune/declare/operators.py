"""The Python code behind a name in `torch.ops`."""

import ast
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload, OpOverloadPacket

from tiletune.autotune.declare.objects import Author
from tiletune.autotune.declare.outline import last_name
from tiletune.autotune.declare.setters import module_of
from tiletune.autotune.declare.source import Namespace, module_text

_REGISTERS = re.compile(r"impl|register_(kernel|autograd)|\w*(custom|triton)_op\w*")
_TORCHS_OWN = ("aten", "prims", "prim", "c10d", "_c10d_functional")


class Registration(NamedTuple):
    statement: ast.stmt
    home: Namespace


def operator_name(value: Any) -> str | None:
    """`namespace::name`, where the value is an operator."""
    value = value.overloadpacket if isinstance(value, OpOverload) else value
    return value._qualified_op_name if isinstance(value, OpOverloadPacket) else None


def definition_of(name: str) -> torch.library.CustomOpDef | None:
    """What `custom_op` or `triton_op` made of it."""
    return OPDEFS.get(name)


def registrations(name: str, author: Author) -> list[Registration]:
    """torch keeps what `Library.impl` is given in C++, so it is looked for in the author's source."""
    namespace, _, own = name.partition("::")
    if namespace in _TORCHS_OWN:
        return []
    wanted = re.compile(rf"({re.escape(namespace)}::|::)?{re.escape(own)}(\.\w+)?")
    named, computed = [], []
    for home in _homes(author, (namespace, own)):
        for statement in module_of(home).body:
            for call in ast.walk(statement):
                if isinstance(call, ast.Call) and _REGISTERS.fullmatch(last_name(call)):
                    parts = [getattr(part, "value", None) for part in ast.walk(call)]
                    if any(isinstance(text, str) and wanted.fullmatch(text) for text in parts):
                        named.append(Registration(statement, home))
                    elif last_name(call) == "impl" and not _starts_with_text(call):
                        computed.append(Registration(statement, home))
    return named or ([] if definition_of(name) else computed)


def _starts_with_text(call: ast.Call) -> bool:
    return any(isinstance(argument, ast.Constant) for argument in call.args[:2])


def _homes(author: Author, words: tuple[str, ...]) -> Iterator[Namespace]:
    for name, module in list(sys.modules.items()):
        home = getattr(module, "__dict__", {}) if author.wrote(name) else {}
        text = module_text(home.get("__file__"))
        if any(word in text for word in words) and _REGISTERS.search(text):
            yield home
