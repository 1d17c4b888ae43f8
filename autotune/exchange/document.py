"""The export file as a whole: its version, its checksums and its layout. See docs/export.md."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import pydantic

from tiletune.autotune.exchange.entries import DeviceEntry, ExportEntry, KernelEntry, StudyEntry
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.stored import Snapshot, StudyRecord

FORMAT = "tiletune"
VERSION = 1
E = TypeVar("E", bound=ExportEntry)
T = TypeVar("T")
_plain = json.JSONEncoder(check_circular=False).encode
_canonical = json.JSONEncoder(check_circular=False, sort_keys=True, separators=(",", ":")).encode
_with_floats = json.JSONDecoder(parse_int=float).decode


def checksum(entry: dict[str, Any]) -> str:
    """Of one entry, so that git can merge two exports. Blind to layout, and to 2.0 against 2."""
    return _checksum_of(_plain({key: value for key, value in entry.items() if key != "checksum"}))


def _checksum_of(text: str) -> str:
    return hashlib.sha256(_canonical(_with_floats(text)).encode()).hexdigest()[:16]


def _sealed(text: str) -> str:
    return f'{{"checksum": "{_checksum_of(text)}", {text[1:]}'


def to_text(snapshot: Snapshot) -> Iterator[str]:
    """The document in pieces, with a line for each entry and each trial, so that diffs are short."""
    return around(snapshot, map(_checked_study_text, snapshot.studies))


def study_text(record: StudyRecord) -> str:
    return _study_lines(StudyEntry.content_of(record))


def _checked_study_text(record: StudyRecord) -> str:
    """A file is read long after it is written, when it is too late to learn that it cannot be."""
    content = StudyEntry.content_of(record)
    StudyEntry.model_validate(content)
    return _study_lines(content)


def _study_lines(content: dict[str, Any]) -> str:
    trials = ",\n".join([f"  {_plain(trial)}" for trial in content.pop("trials")])
    return _sealed(f'{_plain(content)[:-1]}, "trials": [\n{trials}\n]}}')


def around(snapshot: Snapshot, studies: Iterable[T]) -> Iterator[str | T]:
    """`to_text`, with texts from `study_text` in place of the snapshot's studies."""
    sections: dict[str, Iterable[str | T]] = {
        "kernels": (_entry_text(KernelEntry.of(kernel)) for kernel in snapshot.kernels.values()),
        "devices": (_entry_text(DeviceEntry.model_validate(device)) for device in snapshot.devices),
        "studies": studies,
    }
    yield f'{{"format": "{FORMAT}", "version": {VERSION}'
    for name, texts in sections.items():
        yield f',\n"{name}": ['
        for number, text in enumerate(texts):
            yield ",\n" if number else "\n"
            yield text
        yield "\n]"
    yield "}\n"


def _entry_text(entry: ExportEntry) -> str:
    return _sealed(_plain(entry.model_dump(mode="json")))


def from_document(document: Any, source: str = "the export") -> Snapshot:
    """Checks all of it before giving any of it."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{source} is not a file that `tiletune export` wrote in its own format")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise InputError(f"{source} is damaged: its version is not a whole number from 1")
    if version > VERSION:
        raise InputError(
            f"{source} was written by a newer release (its format is version {version}, and this one reads "
            f"up to {VERSION}): upgrade tiletune"
        )
    return Snapshot(
        {entry.name: entry.value() for entry in _entries(document, "kernels", KernelEntry, source)},
        [entry.value() for entry in _entries(document, "devices", DeviceEntry, source)],
        [entry.value() for entry in _entries(document, "studies", StudyEntry, source)],
    )


def _entries(document: dict[str, Any], section: str, kind: type[E], source: str) -> Iterator[E]:
    if not isinstance(document.get(section), list):
        raise InputError(f"{source} is damaged: it has no list of {section}")
    for number, raw in enumerate(document[section]):
        damaged = f"{source} is damaged: {section}[{number}]"
        try:
            entry = kind.model_validate(raw, from_attributes=False)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = "".join(f".{str(step)[:80]}" for step in first["loc"])
            raise InputError(f"{damaged}{place}: {first['msg'].removeprefix('Value error, ')}") from None
        if raw.get("checksum") != checksum(raw):
            raise InputError(f"{damaged} does not match its checksum, so it was changed after the export")
        yield entry
