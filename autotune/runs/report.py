"""A run as JSON, alike on the command line and over HTTP."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

from tiletune.autotune.runs.request import RunRequest
from tiletune.autotune.values.records import now
from tiletune.autotune.values.runs import Run, RunState, WorkerRecord

READY = "is ready:"
_WORKERS_NAMED = 3
_START_S = 120


def waiting(run: Run, workers: Sequence[WorkerRecord], fault: str | None = None) -> str | None:
    """Why a queued run will not start as things stand. None if it only awaits its turn.

    `fault` is why the service's own worker cannot start.
    """
    if run.state is not RunState.QUEUED or run.request is None:
        return None
    request = RunRequest.from_json(run.request)
    obstacles = {worker.name: request.obstacle(worker) for worker in workers}
    if None in obstacles.values():
        return None
    if fault:
        return f"the service's worker cannot start: {fault}"
    if not workers and (now() - run.created_at).total_seconds() < _START_S:
        return "no worker is running yet: one takes some seconds to start, and `tiletune worker` adds one"
    if not workers:
        return "no worker is running: start one with `tiletune worker`"
    reasons = [f"{name} {obstacle}" for name, obstacle in obstacles.items()]
    return f"no worker can take it: {'; '.join(reasons[:_WORKERS_NAMED])}"


def summary(run: Run, workers: Sequence[WorkerRecord], fault: str | None = None) -> dict[str, Any]:
    return {
        "id": run.id,
        "kind": run.kind,
        "kernel": run.kernel,
        "state": run.state,
        "progress": asdict(run.progress),
        "waiting": waiting(run, workers, fault),
        "cancelling": run.cancelling,
        "worker": run.worker,
        "error": run.error or None,
        "created_at": timestamp(run.created_at),
        "started_at": timestamp(run.started_at),
        "finished_at": timestamp(run.finished_at),
    }


def whole(run: Run, workers: Sequence[WorkerRecord], fault: str | None = None) -> dict[str, Any]:
    return summary(run, workers, fault) | {"request": run.request, "results": run.results or []}


def timestamp(moment: datetime | None) -> str | None:
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ") if moment else None
