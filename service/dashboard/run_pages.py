"""Runs. While one is under way, static/controls.js asks for its page again each second."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from tiletune.autotune.runs.report import waiting
from tiletune.autotune.store.studies import shape_key
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.records import Device
from tiletune.autotune.values.schema import Schema
from tiletune.service.api.parameters import Cursor
from tiletune.service.api.runs import RunId
from tiletune.service.dashboard import finding, formats
from tiletune.service.dashboard.rendering import Paged, PageNumber, page_router, render

PAGE_RUNS = 30
PAGE_RESULTS = 100
_WORST_FIRST = ("broken", "failed", "slower", "skipped", "faster", "same", "ok")
_IMPLIED = ("kind", "kernel", "shapes")
router = page_router()


@dataclass(frozen=True)
class Line:
    """One shape of a tuning, a validation or a benchmark."""

    kernel: str
    label: str
    shape_key: str | None
    simulated: bool
    outcome: str
    latency_us: float | None
    ratio: float | None
    detail: str


@router.get("/runs")
def runs(request: Request, cursor: Cursor = None) -> Response:
    queue = request.app.state.store.queue
    page = queue.page(None, cursor, PAGE_RUNS)
    return render(request, "runs.html", page=page, cursor=cursor, workers=queue.workers(), waiting=waiting)


@router.get("/runs/{id}")
def run(request: Request, id: RunId, page: PageNumber = 1) -> Response:
    queue = request.app.state.store.queue
    if (found := queue.get(id)) is None:
        raise HTTPException(404, f"there is no run {id}")
    results = sorted(found.results or [], key=lambda result: _WORST_FIRST.index(_outcome(result)))
    table = Paged(results, page, PAGE_RESULTS)
    return render(
        request,
        "run.html",
        run=found,
        waiting=waiting(found, queue.workers()),
        asked={
            name: value for name, value in (found.request or {}).items() if value and name not in _IMPLIED
        },
        outcomes=Counter(map(_outcome, results)),
        table=table,
        lines=_lines(request, table.rows),
    )


def _outcome(result: Mapping[str, Any]) -> str:
    return result.get("verdict") or ("ok" if _timed(result).get("latency_us") is not None else "failed")


def _timed(result: Mapping[str, Any]) -> Mapping[str, Any]:
    """A tuning gives its figures under `best`, a benchmark under a role, and a validation at the top."""
    return next(filter(None, map(result.get, ("best", "winner", "untuned"))), result)


def _lines(request: Request, results: Sequence[Mapping[str, Any]]) -> list[Line]:
    devices = {stored.device.name: stored.device for stored in request.app.state.store.devices()}
    schemas = {
        kernel: finding.schema_of(request, kernel) for kernel in {r.get("kernel", "") for r in results}
    }
    return [_line(r, schemas[r.get("kernel", "")], devices.get(r.get("device"))) for r in results]


def _line(result: Mapping[str, Any], schema: Schema, device: Device | None) -> Line:
    shape = Shape(result.get("shape", {}))
    counts = ", ".join(
        f"{result[name]} {name}" for name in ("measured", "reused", "failed") if name in result
    )
    return Line(
        kernel=schema.name,
        label=result.get("name") or formats.words(formats.brief(shape, schema)) or schema.name,
        shape_key=shape_key(schema.name, shape, device) if device else None,
        simulated=bool(device and device.simulated),
        outcome=_outcome(result),
        latency_us=_timed(result).get("latency_us"),
        ratio=result.get("ratio"),
        detail=_timed(result).get("detail") or counts,
    )
