"""The database as a running program may use it: whatever goes wrong there costs one warning."""

import contextlib
import functools
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import triton

from tiletune.autotune.declare.runtime import describe, environment
from tiletune.autotune.declare.version import code_version
from tiletune.autotune.dropin.invocation import Invocation
from tiletune.autotune.dropin.key_evidence import KeyEvidence
from tiletune.autotune.dropin.naming import DTYPES_FIELD, kernel_name, name_configs, schema_of, shape_of
from tiletune.autotune.lookup import sources
from tiletune.autotune.lookup.winners import KernelOnDevice
from tiletune.autotune.store.location import MissingStoreError, default_path, is_export, locate
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import TiletuneError
from tiletune.autotune.values.evidence import StudyTrials
from tiletune.autotune.values.mappings import digest
from tiletune.autotune.values.records import Study, Trial, Workload

log = logging.getLogger("tiletune")
_WAIT_S = 5.0
_SERVICE_WAIT_S = 2.0
# Sources that failed, by their setting. A server that does not answer must not be waited for at each key.
_unreadable: set[str | None] = set()
_unwritable: set[str | None] = set()


@functools.cache
def _exported(source: str, scope: KernelOnDevice | None) -> dict[str, list[StudyTrials]]:
    """A file's studies, or a service's in `scope`, by kernel. Read once, however many keys there are."""
    # It brings pydantic, which a program that reads a database need not wait for.
    from tiletune.autotune.exchange.loading import read_export

    if scope:
        snapshot = sources.Service(source).snapshot(_SERVICE_WAIT_S, scope)
    else:
        snapshot = read_export(locate(source).path or source)
    studies = defaultdict(list)
    for record in snapshot.studies:
        studies[record.study.kernel].append(StudyTrials(record.study, record.trials))
    return studies


class BestEffortStore:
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

    def evidence(self) -> KeyEvidence:
        """The database is read as well as a service, as it holds what the service has not been given."""
        served: list[StudyTrials] = []
        if (url := os.environ.get("TILETUNE_URL")) and url not in _unreadable:
            with self._forgiving(_unreadable, url, "Its winners are not used"):
                served = self._among(url, is_service=True)
        return KeyEvidence(self.study, [*self._own(), *served])

    def _own(self) -> list[StudyTrials]:
        source, study = self._source, self.study
        if source not in _unreadable:
            with self._forgiving(_unreadable, source), contextlib.suppress(MissingStoreError):
                if source and ((is_service := sources.is_service(source)) or is_export(source)):
                    return self._among(source, is_service)
                with self._open(True) as store:
                    trials = store.history(study.kernel, study.shape, study.device)
                    return [StudyTrials(its_study, [trial]) for its_study, trial in trials]
        return []

    def _among(self, source: str, is_service: bool) -> list[StudyTrials]:
        shape, device = self.study.shape, self.study.device
        scope = KernelOnDevice(self.study.kernel, device.name) if is_service else None
        studies = _exported(source, scope).get(self.study.kernel, ())
        return [each for each in studies if (each.study.shape, each.study.device) == (shape, device)]

    def record(self, trials: Sequence[Trial]) -> None:
        if trials and self._source not in _unreadable | _unwritable:
            with self._forgiving(_unwritable, self._source), self._open(False) as store:
                self._introduce(store)
                store.record(self.study, trials)

    def journal_prefix(self) -> Path | None:
        """Beside a SQLite file, the crash journal outlives a container just as the file does."""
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
    def _forgiving(
        self, failed: set[str | None], source: str | None, loss: str = "What is tuned now will not be kept"
    ) -> Iterator[None]:
        try:
            yield
        except TiletuneError as error:
            failed.add(source)
            log.warning("tiletune: %s. %s.", str(error).rstrip("."), loss)
