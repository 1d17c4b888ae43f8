"""Where a database is, from what the user typed."""

import os
import re
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs
import sqlalchemy as sa

from tiletune.autotune.values.errors import StoreError

_MOUNTS = Path("/proc/self/mounts")
_NETWORK_SYSTEMS = frozenset(
    ("nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "panfs", "fuse.glusterfs")
)


class MissingStoreError(StoreError):
    """A database that may not be created does not exist yet."""


class UnwritableStoreError(StoreError):
    """The disk is full, or the file or its mount is read-only. Reading may still work."""


@dataclass(frozen=True)
class Location:
    """`name` is for messages and never holds a password. `path` is None for a server."""

    url: sa.URL = field(repr=False)
    name: str
    path: Path | None = None


def default_path() -> Path:
    return platformdirs.user_data_path("tiletune", appauthor=False) / "tiletune.db"


def locate(source: str | Path | None = None) -> Location:
    """None means TILETUNE_DB, or else the default file."""
    text = str(source or os.environ.get("TILETUNE_DB") or default_path())
    if "://" not in text:
        return _file(text)
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        # Not echoed: there is no telling which part of a malformed URL is the password.
        raise StoreError("the database URL is malformed; write postgresql://USER@HOST:PORT/NAME") from None
    backend = url.get_backend_name()
    if backend == "sqlite":
        return _file(url.database or ":memory:")
    if backend in ("http", "https"):
        raise StoreError("a service's address serves only look-ups: name its database with --db")
    if backend not in ("postgresql", "postgres"):
        raise StoreError(f"{backend} databases are not supported: use a SQLite file or PostgreSQL")
    if url.password and "@" in f"{url.host}{url.database}":
        raise StoreError("the database URL has more than one @; write the one in the password as %40")
    name = url.set(query={}).render_as_string(hide_password=True)
    return Location(url.set(drivername="postgresql+psycopg"), name)


def _file(text: str) -> Location:
    if text == ":memory:":
        raise StoreError("an in-memory database would lose every trial: name a file")
    path = Path(os.path.realpath(os.path.expanduser(text)))  # noqa: PTH111  (Path's raises on ~nobody)
    return Location(sa.URL.create("sqlite", database=str(path)), str(path), path)


def is_on_network(path: Path) -> bool:
    """Whether other machines may have the file open too, as a home folder on a cluster."""
    system = ""
    with suppress(OSError):
        for line in _MOUNTS.read_bytes().splitlines():  # a mount comes after those that it covers
            _, escaped, kind = line.split(b" ")[:3]
            folder = re.sub(rb"\\([0-7]{3})", lambda digits: bytes([int(digits[1], 8)]), escaped)
            if path.is_relative_to(os.fsdecode(folder)):
                system = kind.decode()
    return system in _NETWORK_SYSTEMS


def is_export(source: str | Path) -> bool:
    """Whether `source` names a JSON file, such as `tiletune export` writes, rather than a database."""
    try:
        path = locate(source).path
        if path is None or not path.is_file() or not path.stat().st_size or is_database(path):
            return False
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(256).lstrip().startswith("{")
    except (OSError, StoreError):
        return False


def is_database(path: Path) -> bool:
    """Whether the file is a SQLite database, ours or not."""
    if not path.is_file() or path.stat().st_size < 2:  # SQLite takes one byte for an empty database
        return False
    # SQLite must do the reading: closing a descriptor of our own would drop every lock that this
    # process holds on the file, and let another process delete the write-ahead log in use.
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
            connection.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        return error.sqlite_errorname != "SQLITE_NOTADB"
    return True
