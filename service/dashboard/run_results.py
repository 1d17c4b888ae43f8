"""What came of a run, shape by shape: its results if it ended well, and else what it has stored."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from tiletune.autotune.store.stats.runs import NOT_CHECKED, UNFINISHED, RunShape
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.runs import Run, RunState

NOT_MEASURED = "not measured"
NOT_REACHED = (NOT_CHECKED, NOT_MEASURED)
GOOD = ("faster", "same", "ok")
_WORST_FIRST = ("broken", "failed", "slower", "skipped", UNFINISHED, *GOOD, *NOT_REACHED)


def shapes_of(store: Store, run: Run) -> list[RunShape]:
    """The worst first, and last those that it was asked for and has not come to."""
    if run.state is RunState.DONE:
        shapes = list(map(_from_json, run.results or ()))
    else:
        shapes = store.stats.run_so_far(run)
        shapes += _not_reached(run, shapes)
    return sorted(shapes, key=lambda shape: _WORST_FIRST.index(shape.outcome))


def tally(shapes: Iterable[RunShape]) -> Counter[str]:
    return Counter(shape.outcome for shape in shapes)


def listed_tally(store: Store, run: Run) -> Counter[str]:
    """For a list, which is asked for each second and holds no results. An ended run's are read once."""
    if run.state in (RunState.QUEUED, RunState.RUNNING):
        return Counter()
    return _ended_tally(store, run.id, run.finished_at or run.created_at)


@functools.lru_cache(1024)
def _ended_tally(store: Store, run_id: int, ended_at: datetime) -> Counter[str]:
    run = store.queue.get(run_id)
    return tally(shapes_of(store, run) if run else ())


def _not_reached(run: Run, reached: list[RunShape]) -> list[RunShape]:
    """A validation that has begun has listed its winners, so this is for one that has not, or a tuning."""
    request = run.request or {}
    if reached and run.kind == "validate":
        return []
    # A command lists `entries`, since a suite may have several kernels.
    entries = request.get("entries") or [
        {"kernel": run.kernel, "shape": s} for s in request.get("shapes", ())
    ]
    outcome = NOT_MEASURED if run.kind == "tune" else NOT_CHECKED
    asked = (
        RunShape(outcome, entry["kernel"], Shape(entry["shape"]), entry.get("name"), request.get("device"))
        for entry in entries
    )
    seen = {(each.kernel, each.shape) for each in reached}
    return [each for each in asked if (each.kernel, each.shape) not in seen]


def _from_json(result: Mapping[str, Any]) -> RunShape:
    """A tuning gives its figures under `best`, a benchmark under a role, and a validation at the top."""
    timed = next(filter(None, map(result.get, ("best", "winner", "default", "untuned"))), result)
    measured = "ok" if timed.get("latency_us") is not None else "failed"
    counts = (f"{result[name]:,} {name}" for name in ("measured", "reused", "failed") if name in result)
    return RunShape(
        outcome=result.get("verdict") or ("broken" if result.get("withdrawn") else measured),
        kernel=result.get("kernel", ""),
        shape=result.get("shape", {}),
        name=result.get("name"),
        device=result.get("device"),
        config=timed.get("config"),
        latency_us=timed.get("latency_us"),
        ratio=result.get("ratio"),
        detail=timed.get("detail") or ", ".join(counts),
        replacement=result.get("replacement"),
    )
