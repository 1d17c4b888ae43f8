"""The kernels that a worker may run: those installed, and those that its operator named."""

import contextlib
from collections.abc import Sequence

from tiletune.autotune.store.store import Store
from tiletune.autotune.values.catalog import builtin_schemas, installed_targets
from tiletune.autotune.values.errors import InputError, KernelError, TiletuneError
from tiletune.autotune.values.work import LoadedKernel, PreparerCalls
from tiletune.autotune.workers.pool import WorkerPool


class PermittedKernels:
    """A name leads to a file or module only through here: never through a request, or a stored target."""

    def __init__(self, store: Store, pool: WorkerPool, places: Sequence[str]) -> None:
        """Stores the schemas of kernels that are not built in, so that the service can read their shapes."""
        self._targets = installed_targets()
        kernels = []
        for plugin in self._targets.keys() - builtin_schemas().keys():
            with contextlib.suppress(TiletuneError):  # a broken one fails only the runs that name it
                kernels.append(pool.load(plugin))
        for kernel in kernels + [kernel for place in places for kernel in _declared(pool, place)]:
            self._targets[kernel.schema.name] = kernel.schema.target
            store.save_kernel(kernel.schema, kernel.version)

    @property
    def names(self) -> list[str]:
        return sorted(self._targets)

    def load(self, pool: WorkerPool, name: str) -> LoadedKernel:
        """The kernel as its source is now, which may not be as it was when the worker started."""
        if name not in self._targets:
            raise KernelError(f"{name} is not loaded: pass its file to `serve --load` or `worker --load`")
        return pool.prepare(PreparerCalls.describe, self._targets[name])


def _declared(pool: WorkerPool, place: str) -> list[LoadedKernel]:
    kernels = [pool.load(place)] if ":" in place else pool.load_all(place)
    if not kernels:
        raise InputError(f"{place} declares no tunable kernel")
    return kernels
