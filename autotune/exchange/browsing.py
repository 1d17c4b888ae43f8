"""A store to read from, whether `--db` names a database or an export."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tiletune.autotune.exchange.loading import read_export
from tiletune.autotune.store.connections import stamp_of
from tiletune.autotune.store.location import MissingStoreError, is_export, locate
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import TiletuneError
from tiletune.autotune.values.schema import Schema

_LOOK_EVERY_S = 0.25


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


@contextmanager
def scratch_copy(source: str | None) -> Iterator[Store]:
    """A copy that may be written to, and is then thrown away."""
    with tempfile.TemporaryDirectory() as folder:
        with browse(source) as original:
            original.copy_to(Path(folder, "copy.db"))
        with Store.open(Path(folder, "copy.db")) as store:
            yield store


@contextmanager
def follow_export(source: str, warn: Callable[[str], None]) -> Iterator[Store]:
    """`browse`, for a service: when the export is replaced, so is its scratch database."""
    path = locate(source).path or Path(source)
    loaded, ended = stamp_of(path), threading.Event()

    def follow(scratch: Path) -> None:
        nonlocal loaded
        seen = loaded
        while not ended.wait(_LOOK_EVERY_S):
            before, seen = seen, stamp_of(path)
            if seen == before != loaded:  # a file that is still growing is left until it rests
                loaded = seen
                try:
                    snapshot = read_export(path)
                    with tempfile.TemporaryDirectory(dir=scratch.parent) as folder:
                        with Store.open(Path(folder, scratch.name)) as fresh:
                            fresh.merge(snapshot)
                        Path(folder, scratch.name).replace(scratch)
                except (TiletuneError, OSError) as error:
                    warn(f"{error}; the earlier winners are still served")

    with browse(source) as store:
        follower = threading.Thread(target=follow, args=(Path(store.name),), daemon=True)
        follower.start()
        try:
            yield store
        finally:
            ended.set()
            follower.join()


def stored_schemas(source: str | None) -> dict[str, Schema]:
    """A database that does not exist yet has none."""
    with suppress(MissingStoreError), browse(source) as store:
        return {name: kernel.schema for name, kernel in store.kernels().items()}
    return {}
