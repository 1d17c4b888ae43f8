"""Which stored kernel `file.py:name` or `module:name` means, without importing it."""

from collections.abc import Mapping
from pathlib import Path

from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.schema import Schema


def stored_name(named: str, schemas: Mapping[str, Schema]) -> str | None:
    """The name that the kernel is stored under, which `name=` may have made unlike its function's."""
    if named in schemas:
        return named
    place, colon, function = named.rpartition(":")
    if not colon:
        return None
    for name, schema in schemas.items():
        declared_in, _, declared_as = schema.target.rpartition(":")
        if declared_as == function and _same_module(place, declared_in):
            return name
    # Targets are places on one machine: the file may have moved, and an export holds none.
    return function if function in schemas else None


def is_elsewhere(named: str, schema: Schema) -> bool:
    """Whether both say where the kernel is declared, and differ."""
    places = [target.rpartition(":")[0] for target in (named, schema.target)]
    return all(places) and not _same_module(*places)


def stored_target(schema: Schema) -> str:
    if not schema.target:
        raise InputError(
            f"no file is stored for {schema.name}. Name an imported tunable as file.py:name; "
            "a kernel under triton_autotune runs only in its own program"
        )
    place, _, name = schema.target.rpartition(":")
    return f"{_in_this_checkout(Path(place), name)}:{name}" if place.endswith(".py") else schema.target


def version_at(named: str, versions: Mapping[str, Schema]) -> str | None:
    """The version that was last seen where `named` says that the kernel is declared."""
    place = named.rpartition(":")[0]
    here = (
        v
        for v, schema in reversed(list(versions.items()))
        if schema.target and not is_elsewhere(named, schema)
    )
    return next(here, None) if place else None


def _in_this_checkout(file: Path, name: str) -> Path:
    """The working directory's own copy of a file that was last run from another folder, if it has one."""
    for start in range(1, len(file.parts)):
        tail = Path(*file.parts[start:])
        is_nested_checkout = any((folder / ".git").exists() for folder in tail.parents[:-1])
        if (
            not is_nested_checkout
            and (own := tail.absolute()).is_file()
            and name.encode() in own.read_bytes()
        ):
            return own
    return file


def _same_module(a: str, b: str) -> bool:
    shorter, longer = sorted((_parts(a), _parts(b)), key=len)
    return longer[-len(shorter) :] == shorter


def _parts(place: str) -> tuple[str, ...]:
    if not place.endswith(".py"):
        return tuple(place.split("."))
    path = Path(place).expanduser().resolve()
    return path.parent.parts if path.stem == "__init__" else (*path.parent.parts, path.stem)
