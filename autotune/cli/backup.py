"""`tiletune backup`."""

import functools
import re
from pathlib import Path
from typing import Annotated

import typer

from tiletune.autotune.cli import options
from tiletune.autotune.cli.output import notice, print_json
from tiletune.autotune.exchange.browsing import browse
from tiletune.autotune.exchange.destination import Destination, FileKind
from tiletune.autotune.store.location import MissingStoreError
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import InputError, StoreError

_DATABASE = re.compile(rb"SQLite format 3\0")


def command(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The SQLite file to write.")],
    force: options.Force = False,
    db: options.Database = None,
    as_json: options.AsJson = False,
) -> None:
    """Copy the whole database to a SQLite file, even while it is in use. The copy works as --db."""
    try:
        with browse(db) as store:
            kind = FileKind("a backup of tiletune's", _DATABASE, functools.partial(_loss, store))
            destination = Destination(file, kind, db, force)
            _need_plain_file(destination)
            with destination.replacing() as partial:
                store.copy_to(partial)
    except MissingStoreError as error:
        notice(f"{error}, so nothing was written")
        raise typer.Exit(1) from None
    with Store.open(destination.path, read_only=True) as copy:
        trials = copy.count_trials(None, None)
    size = destination.path.stat().st_size
    if as_json:
        print_json({"file": file, "trials": trials, "bytes": size})
    notice(f"wrote {file}: {trials:,} trial{'s' * (trials != 1)}, {size / 1e6:,.1f} MB")


def _need_plain_file(destination: Destination) -> None:
    if destination.is_stream:
        raise InputError("a backup needs a file; for a stream, use `tiletune export - --all`")
    destination.check()
    for log in (Path(f"{destination.path}-{kind}") for kind in ("wal", "journal")):
        if log.exists() and log.stat().st_size:  # SQLite would apply it to the new file
            raise InputError(
                f"{destination.name} is being written to, or was left so ({log.name}): name another"
            )


def _loss(store: Store, path: Path) -> str | None:
    try:
        with Store.open(path, read_only=True) as earlier:
            lacking = store.count_unknown(earlier)
    except StoreError:
        return "is a database, but not one that this release of tiletune can read"
    return f"holds {lacking:,} trial{'s' * (lacking != 1)} that this database lacks" if lacking else None
