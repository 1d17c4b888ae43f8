"""The database as a running program may use it: whatever goes wrong there costs one warning."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import triton

from tiletune.autotune.declare.runtime import describe, environment
from tiletune.autotune.declare.version import code_version
from tiletune.autotune.dropin.invocation import Invocation
from tiletune.autotune.dropin.naming import DTYPES_FIELD, kernel_name, name_configs, schema_of, shape_of
from tiletune.autotune.store.location import MissingStoreError, default_path, is_export, locate
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import TiletuneError
from tiletune.autotune.values.mappings import digest
from tiletune.autotune.values.records import Study, Trial, Workload

log = logging.getLogger("tiletune")
_WAIT_S = 5.0
# Databases that failed, by their setting. A server that does not answer must not be waited for at each key.
_unreadable: set[str | None] = set()
_unwritable: set[str | None] = set()


@functools.cache
def _exported(source: str) -> dict[Study, Sequence[Trial]]:
    """Read once, however many keys a program meets."""
    # It brings pydantic, which a program that reads a database need not wait for.
    from tiletune.autotune.exchange.document import read_file

    snapshot = read_file(locate(source).path or source)
    return {record.study: record.trials for record in snapshot.studies}


class Ledger:
    """One study's trials."""

    def __init__(self, call: Invocation) -> None:
        self._call = call
        self._source = os.environ.get("TILETUNE_DB") or None
        tuner = call.tuner
        *_, jitted = layers = list(call.layers())
        heuristics = [layer.values for layer in layers if isinstance(layer, triton.runtime.Heuristics)]
        self.study = Study(
            kernel_name(tuner.base_fn),
            code_version(jitted, *heuristics),
            shape_of(tuner, call.named),
            describe(call.device),
            environment(),
        )

    def trials(self) -> list[Trial]:
        """Oldest first."""
        if self._source not in _unreadable:
            with self._forgiving(_unreadable), contextlib.suppress(MissingStoreError):
                if self._source and is_export(self._source):
                    return list(_exported(self._source).get(self.study, ()))
                with self._open(True) as store:
                    return store.study_trials(self.study)
        return []

    def record(self, trials: Sequence[Trial]) -> None:
        if trials and self._source not in _unreadable | _unwritable:
            with self._forgiving(_unwritable), self._open(False) as store:
                self._introduce(store)
                store.record(self.study, trials)

    def notes_prefix(self) -> Path | None:
        """Beside a SQLite file, the notes outlive a container just as the file does."""
        with contextlib.suppress(TiletuneError, OSError):
            location = locate(self._source)
            home = location.path or default_path()
            if home.resolve() == default_path().resolve():
                home.parent.mkdir(parents=True, exist_ok=True)
            return home.with_name(f"{home.name}-notes") / digest(location.name, repr(self.study))
        return None

    def _open(self, read_only: bool) -> Store:
        return Store.open(self._source, read_only=read_only, wait_s=_WAIT_S)

    def _introduce(self, store: Store) -> None:
        """A look-up that names no dtypes means those that the kernel was first tuned with."""
        study, tuner = self.study, self._call.tuner
        known = store.kernels().get(study.kernel)
        defaults = {field.name: field.default for field in known.schema.fields} if known else {}
        configs = [*name_configs(tuner.configs), *self._call.configs]
        usual_dtypes = defaults.get(DTYPES_FIELD) or study.shape[DTYPES_FIELD]
        store.save_kernel(schema_of(tuner, configs, usual_dtypes), study.version)
        store.note_device(study.device, study.environment)
        store.open_study(study, Workload())

    @contextlib.contextmanager
    def _forgiving(self, failed: set[str | None]) -> Iterator[None]:
        try:
            yield
        except TiletuneError as error:
            failed.add(self._source)
            log.warning("tiletune: %s. What is tuned now will not be kept.", str(error).rstrip("."))
