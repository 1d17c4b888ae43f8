"""Which winners a validation checks, and with what code."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence

from tiletune.autotune.lookup.matching import Freshness
from tiletune.autotune.lookup.targets import stored_target
from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.catalog import installed_targets
from tiletune.autotune.values.errors import InputError, KernelError, StoreError, TiletuneError
from tiletune.autotune.values.evidence import ShapeEvidence
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.records import Device, Winner
from tiletune.autotune.values.work import LoadedKernel
from tiletune.autotune.workers.pool import WorkerPool

Load = Callable[[str], LoadedKernel]


def load_as_stored(store: Store, pool: WorkerPool, name: str) -> LoadedKernel:
    target = name if name in installed_targets() else stored_target(store.kernels()[name].schema)
    kernel = pool.load(target)
    if kernel.schema.name != name:
        raise KernelError(f"{target} is now called {kernel.schema.name}")
    return kernel


def winners_to_check(
    lookup: WinnerLookup, pool: WorkerPool, load: Load, kernel: str | None = None, device: str | None = None
) -> list[Winner]:
    """One for each shape that has had any: today's version's, even if withdrawn, or else another's."""
    groups: dict[tuple[str, Device], list[ShapeEvidence]] = defaultdict(list)
    for evidence in lookup.evidence(kernel, device):
        if evidence.winners or evidence.withdrawn:
            groups[evidence.kernel, evidence.device].append(evidence)
    return [
        winner
        for (name, model), shapes in groups.items()
        for winner in _of_kernel(shapes, pool, _if_loadable(load, name) if model in pool.devices else None)
    ]


def _if_loadable(load: Load, name: str) -> LoadedKernel | None:
    try:
        return load(name)
    except StoreError:
        raise
    except TiletuneError:  # each of its winners is then skipped, with the reason
        return None


def _of_kernel(
    shapes: Sequence[ShapeEvidence], pool: WorkerPool, kernel: LoadedKernel | None
) -> list[Winner]:
    now = Freshness(lambda: kernel.version if kernel else None, pool.environment)
    # A shape that was stored before a field was added is the one that has the field's default.
    alike: dict[Shape, list[tuple[bool, Winner]]] = defaultdict(list)
    for evidence in shapes:
        shape = evidence.shape
        with contextlib.suppress(InputError):
            shape = kernel.schema.parse(shape) if kernel else shape
        alike[shape] += [(True, w) for w in evidence.winners] + [(False, w) for w in evidence.withdrawn]

    def rank(candidate: tuple[bool, Winner]) -> tuple[object, ...]:
        stands, winner = candidate
        return now.has_version(winner.study), stands, now.rank(winner)

    return [max(candidates, key=rank)[1] for candidates in alike.values()]
