"""One shape's work, in a process on some node. That process keeps its workers from shape to shape."""

import contextlib
import os
import socket
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from tiletune.autotune.cluster.parcel import Parcel
from tiletune.autotune.store.location import locate
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.tune import Options, Request, Result, tune
from tiletune.autotune.values.errors import InputError, KernelError, TiletuneError
from tiletune.autotune.values.schema import Schema
from tiletune.autotune.values.work import Loaded
from tiletune.autotune.workers.rig import Rig


@dataclass(frozen=True)
class Job:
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


class _Bench:
    """What is slow to set up. It ends with its process: the workers watch for that themselves."""

    def __init__(self, job: Job) -> None:
        if identify(job.database) != job.file:
            raise InputError(
                f"the SQLite file {locate(job.database).name} cannot be shared with other machines: "
                "give --db a PostgreSQL URL that every node can reach"
            )
        if job.interpret:
            os.environ["TRITON_INTERPRET"] = "1"
        with contextlib.ExitStack() as stack:
            self._rig = stack.enter_context(Rig(job.timeout_s))
            self._store = stack.enter_context(_SharedStore.open(job.database))
            self._copies = stack.enter_context(tempfile.TemporaryDirectory(prefix="tiletune-"))
            self.close = stack.pop_all().close
        self._kernels: dict[str, Loaded] = {}

    def tune(self, job: Job, parcel: Parcel, request: Request) -> Result:
        if parcel.target not in self._kernels:
            self._kernels[parcel.target] = self._load(parcel, request.kernel)
        self._store.target = parcel.target
        ours = replace(request, kernel=self._kernels[parcel.target])
        return tune(self._store, self._rig, [ours], job.options, job.run)[0]

    def _load(self, parcel: Parcel, wanted: Loaded) -> Loaded:
        # In its own place, on a shared file system, a file also finds the data that lies beside it.
        target = (
            parcel.target if parcel.is_here() else parcel.unpack(Path(tempfile.mkdtemp(dir=self._copies)))
        )
        kernel = self._rig.load(target)
        if kernel.version != wanted.version:
            raise KernelError(f"the code of {wanted.schema.name} is not the head's: install the same version")
        return kernel


_benches: dict[tuple[int | None, str | None], _Bench] = {}


def tune_shape(job: Job, parcel: Parcel, request: Request) -> Result | TiletuneError:
    """Returns an error that would only happen again, and raises one that is worth another try."""
    # Ray may hand this process another card for its next task, and a rig stays with the one it began on.
    key = job.run, os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("HIP_VISIBLE_DEVICES")
    try:
        if key not in _benches:
            _close()
            _benches[key] = _Bench(job)
        return _benches[key].tune(job, parcel, request)
    except (InputError, KernelError) as error:
        return type(error)(f"on node {socket.gethostname()}: {error}")
    except Exception:
        _close()
        raise


def _close() -> None:
    while _benches:
        _benches.popitem()[1].close()
