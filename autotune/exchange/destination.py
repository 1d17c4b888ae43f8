"""The one rule for the files that users name for us to write.

We write where there is nothing, or a file of the kind being written that loses nothing by it. Anything else
takes `--force`. The database in use and the files that SQLite keeps beside a database are never written.
"""

import codecs
import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO, cast

from tiletune.autotune.store.location import is_database, is_export, locate
from tiletune.autotune.values.errors import InputError, StoreError

STANDARD_OUTPUT = ("-", "/dev/stdout")
_OPENING_BYTES = 2**16
_SQLITE_OPENING = b"SQLite format 3\0"
_SQLITE_SIDE_FILE = re.compile(r"(.+)-(?:wal|shm|journal)")


@dataclass(frozen=True)
class FileKind:
    """`name` follows "is not" in a message. `opening` matches the first bytes of such a file.

    `loss` is asked only about a file that opens so. It says what writing would cost, such as "holds 3 winners
    that this export lacks", or gives None.
    """

    name: str
    opening: re.Pattern[bytes]
    loss: Callable[[Path], str | None] = lambda path: None


@dataclass(frozen=True)
class Destination:
    """`name` is as the user typed it, and `database` as `--db` takes it."""

    name: str
    kind: FileKind
    database: str | None = None
    force: bool = False
    advice: str = "name another file, or give --force to replace it"

    @property
    def path(self) -> Path:
        """With links followed, so that a link stays one and the rule is held against what it leads to."""
        return Path(os.path.realpath(os.path.expanduser(self.name)))  # noqa: PTH111  (Path's raises on ~nobody)

    @property
    def is_stream(self) -> bool:
        """A pipe or a terminal holds nothing to lose, and reading it would block or take another's input."""
        given = Path(self.name)
        return self.name in STANDARD_OUTPUT or given.is_fifo() or given.is_char_device()

    def check(self) -> None:
        """Raises InputError where the rule forbids writing. Call it before any long work."""
        with self._explaining():
            if self.is_stream:
                return
            path = self.path
            if not path.parent.is_dir():
                raise InputError(f"cannot write {self.name}: the folder {path.parent} does not exist")
            if path.exists() and not path.is_file():
                what = "a folder" if path.is_dir() else "not an ordinary file"
                raise InputError(f"cannot write {self.name}: it is {what}")
            if part := self._part_of_a_database(path):
                raise InputError(f"{self.name} is {part}, which is never written over: name another file")
            if not self.force and (objection := self._objection(path)):
                raise InputError(f"{self.name} {objection}. It was left untouched: {self.advice}")

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """A new file to fill, which then takes this one's place: a reader sees the old or the new, whole."""
        self.check()
        path = self.path
        partial = path.with_name(f".tiletune-{secrets.token_hex(8)}.partial")
        with self._explaining():
            partial.touch(exist_ok=False)
            try:
                if path.exists():  # before it is filled, since the old file may be private
                    partial.chmod(path.stat().st_mode | 0o600)
                yield partial
                with partial.open("rb") as file:
                    os.fsync(file.fileno())
                if path.exists():
                    shutil.copymode(path, partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def writing(self) -> Iterator[TextIO]:
        """`replacing` for text, which may also go to a stream."""
        if self.name in STANDARD_OUTPUT:
            sys.stdout.flush()
            yield cast(TextIO, codecs.getwriter("utf-8")(sys.stdout.buffer))  # whatever the locale
        elif self.is_stream:
            with self._explaining(), Path(self.name).open("w", encoding="utf-8", newline="") as file:
                yield file
        else:
            with self.replacing() as partial, partial.open("w", encoding="utf-8", newline="") as file:
                yield file

    def _part_of_a_database(self, path: Path) -> str | None:
        side_file = _SQLITE_SIDE_FILE.fullmatch(path.name)
        if side_file and (is_database(owner := path.with_name(side_file[1])) or self._is_in_use(owner)):
            return f"a part of the database {owner}"
        return "the database in use" if self._is_in_use(path) else None

    def _is_in_use(self, path: Path) -> bool:
        """An export that stands in for the database is not: it was read whole, and the rule covers it."""
        with suppress(StoreError):
            if (used := locate(self.database).path) and not is_export(used):
                return path.samefile(used) if path.exists() and used.exists() else path == used
        return False

    def _objection(self, path: Path) -> str | None:
        if not path.exists():
            return None
        if not os.access(path, os.R_OK | os.W_OK):
            return "is protected by its permissions"
        opening = _opening(path)
        if len(opening) < _OPENING_BYTES and not opening.strip():
            return None
        if self.kind.opening.match(opening):
            return self.kind.loss(path)
        return f"is {'a database, ' * (opening == _SQLITE_OPENING)}not {self.kind.name}"

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write {self.name}: {error.strerror}") from None


def _opening(path: Path) -> bytes:
    if is_database(path):  # only SQLite may open one: see `is_database`
        return _SQLITE_OPENING
    with path.open("rb") as file:
        return file.read(_OPENING_BYTES).removeprefix(b"\xef\xbb\xbf")
