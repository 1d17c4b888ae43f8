"""Which winners a validation checks, and with what code."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence

from tiletune.autotune.lookup.matching import Freshness
from tiletune.autotune.lookup.targets import stored_target
from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.values.catalog import installed_targets
from tiletune.autotune.values.errors import InputError, KernelError, StoreError, TiletuneError
from tiletune.autotune.values.evidence import Failure, ShapeEvidence, is_fault
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.records import Device, Winner
from tiletune.autotune.values.schema import Schema
from tiletune.autotune.values.work import LoadedKernel
from tiletune.autotune.workers.pool import WorkerPool

LoadKernel = Callable[[str], LoadedKernel]


def load_named(pool: WorkerPool, stored: Schema) -> LoadedKernel:
    """The kernel of that name: an installed one, or the one from where it was last run."""
    target = stored.name if stored.name in installed_targets() else stored_target(stored)
    kernel = pool.load(target)
    if kernel.schema.name != stored.name:
        raise KernelError(f"{target} is now called {kernel.schema.name}")
    return kernel


def excuse_for(winner: Winner, pool: WorkerPool) -> str | None:
    """Why no edit could make it run here, if that is so."""
    if winner.study.device not in pool.devices:
        return f"this machine has no {winner.study.device.name}"
    if winner.trial.check != "reference":
        return "a kernel under triton_autotune runs only in its own program"
    return None


def is_set_aside(winner: Winner, kernel: LoadedKernel) -> bool:
    """Whether calls run the default in its place, until a validation has stored that it still passes."""
    return winner.study.version != kernel.version and not kernel.schema.nearest


def shapes_where_nothing_passed(
    lookup: WinnerLookup, pool: WorkerPool, load: LoadKernel, kernel: str | None = None
) -> list[Failure]:
    """A fault of today's code for each. They have never had a winner to check, and a call there raises."""
    found = []
    for evidence in lookup.evidence(kernel):
        if evidence.winners or evidence.withdrawn or evidence.device not in pool.devices:
            continue
        faults = [failure for failure in evidence.failures if is_fault(failure.trial)]
        today = _if_loadable(load, evidence.kernel) if faults else None
        if today and all(each.study.version != today.version for each in evidence.passes):
            found += [fault for fault in faults if fault.study.version == today.version][:1]
    return found


def winners_to_check(
    lookup: WinnerLookup,
    pool: WorkerPool,
    load: LoadKernel,
    kernel: str | None = None,
    device: str | None = None,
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


def _if_loadable(load: LoadKernel, name: str) -> LoadedKernel | None:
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
