"""Arguments and options that several commands take."""

from typing import Annotated

import typer

from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field, as_typed, list_items

Database = Annotated[
    str | None,
    typer.Option(
        "--db",
        envvar="TILETUNE_DB",
        show_default=False,
        help="A path or an SQLAlchemy URL. The default is a SQLite file in your data folder.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the file even where something in it is lost.")]
_KERNEL = typer.Argument(metavar="KERNEL", help="A registered name, file.py:name or module:name.")
Kernel = Annotated[str, _KERNEL]
OptionalKernel = Annotated[str | None, _KERNEL]
Fields = Annotated[list[str] | None, typer.Argument(metavar="FIELD=VALUE...", help="The shape.")]
Suite = Annotated[
    str | None, typer.Option(metavar="NAME_OR_FILE", help="A built-in suite, or a file of shapes.")
]
AllLengths = Annotated[
    bool, typer.Option("--all-lengths", help="Every length in a TunableOp list, not a spread of them.")
]
Timeout = Annotated[
    float | None, typer.Option(min=0.001, max=86_400, metavar="SECONDS", help="The limit on one trial (60).")
]
TensorParallel = Annotated[int, typer.Option("--tp", min=1, help="Tensor-parallel size, for --model.")]
ExpertParallel = Annotated[int, typer.Option("--ep", min=1, help="Expert-parallel size, for --model.")]
FuseShared = Annotated[
    bool | None,
    typer.Option(
        "--fuse-shared/--no-fuse-shared", help="Whether SGLang runs the shared expert with the routed ones."
    ),
]


def token_counts(text: str | None) -> tuple[int, ...] | None:
    return None if text is None else Field("--tokens", "ints", minimum=1).parse(as_typed("--tokens", text))


def pairs(words: list[str] | None, form: str = "FIELD=VALUE") -> dict[str, str]:
    values: dict[str, str] = {}
    for word in words or ():
        name, equals, value = word.partition("=")
        if not equals or not name:
            raise InputError(f"expected {form}, got {word!r}")
        if name in values:
            raise InputError(f"{name} is given twice")
        values[name] = as_typed(name, value)
    return values


def knob_values(words: list[str] | None) -> dict[str, list[str]]:
    return {knob: list_items(values) for knob, values in pairs(words, "KNOB=V,V").items()}
