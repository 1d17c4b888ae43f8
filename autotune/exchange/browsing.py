"""A store to read from, whether `--db` names a database or an export."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tiletune.autotune.exchange.loading import read_export
from tiletune.autotune.store.location import MissingStoreError, is_export, locate
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.schema import Schema


@contextmanager
def browse(source: str | None) -> Iterator[Store]:
    """Changes nothing at `source`. An export is loaded into a scratch database."""
    path = locate(source).path
    if path and is_export(path):
        with tempfile.TemporaryDirectory() as folder, Store.open(Path(folder, "export.db")) as store:
            store.merge(read_export(path))
            yield store
    else:
        with Store.open(source, read_only=True) as store:
            yield store


def stored_schemas(source: str | None) -> dict[str, Schema]:
    """A database that does not exist yet has none."""
    with suppress(MissingStoreError), browse(source) as store:
        return {name: kernel.schema for name, kernel in store.kernels().items()}
    return {}
