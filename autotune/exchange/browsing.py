"""A store to read from, whether `--db` names a database or an export."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tiletune.autotune.exchange.document import read_file
from tiletune.autotune.store.location import is_export, locate
from tiletune.autotune.store.store import Store


@contextmanager
def browse(source: str | None) -> Iterator[Store]:
    """Changes nothing at `source`. An export is loaded into a scratch database."""
    path = locate(source).path
    if path and is_export(path):
        with tempfile.TemporaryDirectory() as folder, Store.open(Path(folder, "export.db")) as store:
            store.merge(read_file(path))
            yield store
    else:
        with Store.open(source, read_only=True) as store:
            yield store
