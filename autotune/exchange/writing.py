"""Writing a snapshot to a file, in any of the formats."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import TextIO

from tiletune.autotune.exchange import document, spreadsheet, t4
from tiletune.autotune.store.location import is_database
from tiletune.autotune.store.stored import Snapshot
from tiletune.autotune.suites.read import read_suite
from tiletune.autotune.values.errors import InputError

STANDARD_OUTPUT = "-"


class Format(StrEnum):
    JSON = "json"
    CSV = "csv"
    T4 = "t4"


def export(snapshot: Snapshot, destination: str, form: Format, everything: bool) -> int:
    """Returns the number of trials written. Only our own format has a place for withdrawals."""
    rows = [
        (record, trial)
        for record in snapshot.studies
        for trial in record.trials
        if everything or form is Format.JSON or trial == record.winner
    ]
    try:
        with _replacing(destination) as file:
            if form is Format.JSON:
                file.writelines(document.to_text(snapshot))
            else:
                (spreadsheet if form is Format.CSV else t4).write(rows, file)
    except OSError as error:
        raise InputError(f"cannot write {destination}: {error.strerror}") from None
    return len(rows)


def _input_kind(path: Path) -> str | None:
    """Other commands take these files where `export` takes its output, so the slip is easy."""
    if is_database(path):
        return "a database"
    if path.suffix == ".py" and path.exists():
        return "Python source"
    with suppress(InputError):
        if "kernel_version" not in read_suite(path)[0].fields:  # our own CSV has that column
            return "a suite"
    return None


@contextmanager
def _replacing(destination: str) -> Iterator[TextIO]:
    """A reader sees the old file or the new one, and a failure leaves the old."""
    if destination == STANDARD_OUTPUT:
        yield sys.stdout
        return
    path = Path(destination).expanduser()
    if path.exists() and not path.is_file():  # a pipe or a device must stay what it is
        with path.open("w", encoding="utf-8", newline="") as file:
            yield file
        return
    path = path.resolve()
    if kind := _input_kind(path):
        raise InputError(f"{destination} is {kind}, which the export would overwrite: name another file")
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            yield file
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
