"""Opening a database: refuse what is not ours, create what is missing, migrate what is old."""

import functools
import re
import sqlite3
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import sqlalchemy as sa

from tiletune import migrations
from tiletune.autotune.store import revisions, winners
from tiletune.autotune.store.connections import error_name
from tiletune.autotune.store.database import Database, sqlite_too_old
from tiletune.autotune.store.location import (
    Location,
    MissingStoreError,
    UnwritableStoreError,
    default_path,
    is_export,
    is_on_network,
)
from tiletune.autotune.store.sqlite_file import is_writable
from tiletune.autotune.values.errors import StoreError
from tiletune.autotune.values.records import now

_SCRIPTS = Path(migrations.__file__).parent
_MIGRATION_LOCK = 0x74696C65  # any number that all PostgreSQL clients agree on
_PAGE_BYTES = 4096
_alembic_turn = threading.Lock()  # Alembic keeps the migration in progress in a global


@functools.cache
def known_revisions() -> list[str]:
    """Oldest first. Read from the scripts' names, because importing Alembic costs more than a look-up."""
    found = (re.search(r"\d{4}", script.name) for script in (_SCRIPTS / "versions").glob("*.py"))
    return sorted(match[0] for match in found if match)


def open_database(location: Location, read_only: bool, create: bool, wait_s: float) -> Database:
    if location.path and not read_only and (too_old := sqlite_too_old()):
        raise StoreError(f"cannot open the database {location.name}: {too_old}")
    database = Database(location, read_only, wait_s)
    try:
        with database.explaining("open"):
            revision = _inspect_file(database, location.path, create) if location.path else _inspect(database)
            if revision is None and not create:
                raise MissingStoreError(f"there is no database at {location.name}; `tiletune tune` makes one")
            if revision is None and not location.path:
                _need_unicode(database)
            if not read_only and location.path:
                _need_writable(location.path)
                _choose_journal(database, location.path)
            if not read_only and revision != known_revisions()[-1]:
                migrate(database)
    except BaseException:
        database.close()
        raise
    database.prepare = functools.partial(_open_replacement, location, read_only, wait_s)
    return database


def _open_replacement(location: Location, read_only: bool, wait_s: float) -> None:
    """It is checked, and migrated, as the file before it was."""
    with suppress(UnwritableStoreError):
        open_database(location, read_only, False, wait_s).close()


def _inspect_file(database: Database, path: Path, create: bool) -> str | None:
    if path.is_dir():
        raise StoreError(f"{path} is a folder; name a file in it, such as {path / 'tiletune.db'}")
    if not path.exists():
        _need_folder(path, create)
        return None
    if is_export(path):
        raise StoreError(
            f"{path} is not a database. If it is an export, it is read-only and serves only look-ups: "
            "`tiletune import` merges it into a database"
        )
    if path.stat().st_size == 1:  # SQLite takes such a file for an empty one
        raise StoreError(f"{path} is not a database; it was left untouched")
    if Path(f"{path}-journal").exists() and path.stat().st_size <= _PAGE_BYTES:
        return None  # its creation was cut short, or is under way: one page holds no table
    with closing(Database(database.location, True, database.wait_s)) as reader:
        return _inspect(reader)


def _need_folder(path: Path, create: bool) -> None:
    """Only the default folder is ours to make. Any other that is missing is a slip in the path."""
    if path != default_path().resolve() and not path.parent.is_dir():
        raise StoreError(f"cannot open the database {path}: the folder {path.parent} does not exist")
    if create:
        path.parent.mkdir(parents=True, exist_ok=True)


def _need_writable(path: Path) -> None:
    if path.exists() and not is_writable(path):
        raise UnwritableStoreError(
            f"cannot write to the database {path}: the file or its folder is read-only"
        )


def _need_unicode(database: Database) -> None:
    """Any other encoding would refuse some compiler's message, in the middle of a sweep."""
    with database.reading() as connection:
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
    if encoding not in ("UTF8", "SQL_ASCII"):  # the latter keeps whatever bytes it is given
        raise StoreError(
            f"{database.location.name} is in {encoding}, which cannot hold every text: "
            "make it with `createdb --encoding UTF8 --template template0`"
        )


def _inspect(database: Database) -> str | None:
    with database.reading() as connection:
        return _revision(connection, database.location.name)


def _revision(connection: sa.Connection, name: str) -> str | None:
    """The schema's revision, or None for an empty database."""
    tables = sa.inspect(connection).get_table_names()
    if not tables:
        return None
    if migrations.VERSION_TABLE not in tables:
        raise StoreError(f"{name} is not a tiletune database: it has other tables. It was left untouched")
    revision = connection.scalar(sa.text(f"SELECT version_num FROM {migrations.VERSION_TABLE}"))
    if revision not in known_revisions():
        raise StoreError(
            f"{name} was made by a newer release (its schema is {revision}, and this one knows up to "
            f"{known_revisions()[-1]}): upgrade tiletune. It was left untouched"
        )
    return revision


def _choose_journal(database: Database, path: Path) -> None:
    # A write-ahead log is kept in order through shared memory, so two machines would damage the file.
    mode = "DELETE" if is_on_network(path) else "WAL"
    # When two processes switch at once, SQLite refuses one outright instead of making it wait.
    deadline = time.monotonic() + database.wait_s
    while True:
        try:
            with database.connected(writes=True) as connection:
                connection.exec_driver_sql(f"PRAGMA journal_mode = {mode}").all()
                connection.commit()
            return
        except sa.exc.OperationalError as error:
            if "BUSY" not in error_name(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def migrate(database: Database, target: str = "head") -> None:
    """One transaction: if it fails or is killed, the database stays as it was."""
    from alembic import command
    from alembic.config import Config

    path = database.location.path
    with _alembic_turn, database.writing() as connection:
        if not path:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        revision = _revision(connection, database.location.name)
        if revision == known_revisions()[-1]:
            return  # another process was first
        if path and revision:
            _back_up(path, revision)
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(_SCRIPTS).replace("%", "%%"))
        command.upgrade(config, target)
        if revision and target == "head":  # another release may have folded trials by other rules
            revisions.advance(connection, winners.derive_all(connection))


def _back_up(path: Path, revision: str) -> None:
    backup = Path(f"{path}.{revision}-{now():%Y%m%dT%H%M%S}.bak")
    partial = path.with_name(f".{path.name}.tiletune-backup.partial")
    try:
        partial.unlink(missing_ok=True)
        with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(partial)) as copy:
            partial.chmod(path.stat().st_mode)
            source.backup(copy)
        partial.replace(backup)
    finally:
        partial.unlink(missing_ok=True)
