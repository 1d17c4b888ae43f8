"""One shape's work, in a process on some node. That process keeps its workers from shape to shape."""

import contextlib
import os
import socket
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from tiletune.autotune.cluster.source_bundle import SourceBundle
from tiletune.autotune.store.location import locate
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.session import ShapeRequest
from tiletune.autotune.sweep.tune import Options, Result, tune
from tiletune.autotune.values.errors import InputError, KernelError, TiletuneError
from tiletune.autotune.values.schema import Schema
from tiletune.autotune.values.work import LoadedKernel
from tiletune.autotune.workers.pool import WorkerPool


@dataclass(frozen=True)
class SweepSettings:
    """What all the shapes of a sweep share. `file` is the head's `identify(database)`."""

    database: str = field(repr=False)
    file: tuple[str, int, int] | None
    options: Options
    run: int | None
    timeout_s: float | None
    interpret: bool


def identify(database: str) -> tuple[str, int, int] | None:
    """Which SQLite file this is, and under which running Linux: its locks hold in no other, NFS or not."""
    path = locate(database).path
    if path is None or not path.exists():
        return None
    status = path.stat()
    return Path("/proc/sys/kernel/random/boot_id").read_text(), status.st_dev, status.st_ino


class _SharedStore(Store):
    """Keeps a kernel under the place where its user has it, not that of this node's copy."""

    target = ""

    def save_kernel(self, schema: Schema, version: str) -> None:
        super().save_kernel(replace(schema, target=self.target), version)


class _NodeTuner:
    """What is slow to set up. It ends with its process: the workers watch for that themselves."""

    def __init__(self, settings: SweepSettings) -> None:
        if identify(settings.database) != settings.file:
            raise InputError(
                f"the SQLite file {locate(settings.database).name} cannot be shared with other machines: "
                "give --db a PostgreSQL URL that every node can reach"
            )
        if settings.interpret:
            os.environ["TRITON_INTERPRET"] = "1"
        with contextlib.ExitStack() as stack:
            self._pool = stack.enter_context(WorkerPool(settings.timeout_s))
            self._store = stack.enter_context(_SharedStore.open(settings.database))
            self._copies = stack.enter_context(tempfile.TemporaryDirectory(prefix="tiletune-"))
            self.close = stack.pop_all().close
        self._kernels: dict[str, LoadedKernel] = {}

    def tune(self, settings: SweepSettings, bundle: SourceBundle, request: ShapeRequest) -> Result:
        if bundle.target not in self._kernels:
            self._kernels[bundle.target] = self._load(bundle, request.kernel)
        self._store.target = bundle.target
        ours = replace(request, kernel=self._kernels[bundle.target])
        return tune(self._store, self._pool, [ours], settings.options, settings.run)[0]

    def _load(self, bundle: SourceBundle, wanted: LoadedKernel) -> LoadedKernel:
        # In its own place, on a shared file system, a file also finds the data that lies beside it.
        target = (
            bundle.target if bundle.is_here() else bundle.unpack(Path(tempfile.mkdtemp(dir=self._copies)))
        )
        kernel = self._pool.load(target)
        if kernel.version != wanted.version:
            raise KernelError(
                f"the code of {wanted.schema.name} is not the head's: install the same version, "
                "and give the variables and files that it reads the same values"
            )
        return kernel


_tuners: dict[tuple[int | None, str | None], _NodeTuner] = {}


def tune_shape(
    settings: SweepSettings, bundle: SourceBundle, request: ShapeRequest
) -> Result | TiletuneError:
    """Returns an error that would only happen again, and raises one that is worth another try."""
    # Ray may hand this process another card for its next task, and a pool stays with the one it began on.
    key = settings.run, os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("HIP_VISIBLE_DEVICES")
    try:
        if key not in _tuners:
            _close()
            _tuners[key] = _NodeTuner(settings)
        return _tuners[key].tune(settings, bundle, request)
    except (InputError, KernelError) as error:
        return type(error)(f"on node {socket.gethostname()}: {error}")
    except Exception:
        _close()
        raise


def _close() -> None:
    while _tuners:
        _tuners.popitem()[1].close()
