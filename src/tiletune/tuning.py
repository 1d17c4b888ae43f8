"""Tuning from Python."""

import os
import sys
from collections.abc import Iterable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from tiletune.autotune.lookup import resolver
from tiletune.autotune.search.strategies import STRATEGIES
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep import tune as sweep
from tiletune.autotune.sweep.session import ShapeRequest
from tiletune.autotune.values.errors import InputError, KernelError, unknown
from tiletune.autotune.values.work import LoadedKernel
from tiletune.autotune.workers.pool import WorkerPool


def tune(
    kernel: Any,
    shapes: Iterable[Mapping[str, Any]],
    *,
    budget: int | None = None,
    strategy: str = "guided",
    db: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
) -> list[sweep.Result]:
    """As `tiletune tune`: gives a result for each shape and model of device, whose `best` is the winner.

    `kernel` is a tunable, a built-in kernel, or a name such as "gemm" or "my.py:scale".
    """
    listed = list(shapes) if isinstance(shapes, Iterable) and not isinstance(shapes, Mapping | str) else None
    if listed is None or not all(isinstance(shape, Mapping) for shape in listed):
        raise InputError('shapes must be a list of mappings of fields, such as [{"n": 4096}]')
    if strategy not in STRATEGIES:
        raise unknown("strategy", strategy, STRATEGIES)
    if budget is not None and (type(budget) is not int or budget < 1):
        raise InputError(f"budget must be a whole number from 1, not {budget!r}")
    with WorkerPool(timeout) as pool:
        loaded = load_in_workers(pool, kernel)
        requests = [ShapeRequest(loaded, loaded.schema.parse(shape)) for shape in listed]
        asked: dict[str, Any] = {"kernel": loaded.schema.name, "budget": budget, "strategy": strategy}
        asked["shapes"] = [request.shape for request in requests]
        with Store.open(None if db is None else os.fspath(db)) as store, store.own_run("tune", asked) as run:
            results = sweep.tune(store, pool, requests, sweep.Options(budget, strategy), run.id)
            run.results = [result.to_json() for result in results]
    resolver.read_again()
    return results


def load_in_workers(pool: WorkerPool, kernel: Any) -> LoadedKernel:
    """Workers import a kernel for themselves, and must find the very code that this process has."""
    if isinstance(kernel, str):
        return pool.load(kernel)
    from tiletune.autotune.declare.tunable import Tunable  # a kernel that is named needs no torch here

    declared = getattr(kernel, "tunable", kernel)
    if not isinstance(declared, Tunable):
        raise InputError(f"kernel must be one of tiletune's, a tunable or a name, not {kernel!r}")
    loaded = pool.load(_target(declared))
    if loaded.version != declared.version:
        raise KernelError(
            f"{loaded.schema.name} is not the same when a worker imports it: {loaded.file} was edited, or "
            "this program has changed a setting that the kernel reads"
        )
    return loaded


def _target(declared: Any) -> str:
    own = sys.modules.get(declared.launch.__module__)
    for module in (own, *list(sys.modules.values())):
        members = getattr(module, "__dict__", {})
        name = next((name for name, value in list(members.items()) if value is declared), None)
        if name and (file := members.get("__file__")) and Path(file).is_file():
            package = members.get("__package__") and members["__name__"] != "__main__"
            top = members["__name__"].partition(".")[0]
            is_importable = package and (top == "tiletune" or PathFinder.find_spec(top))
            return f"{members['__name__'] if is_importable else Path(file).resolve()}:{name}"
    raise InputError(
        f"{declared.schema.name} must be declared at the top level of a file, so that workers can import it"
    )
