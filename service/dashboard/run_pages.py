"""Runs. While one is under way, static/controls.js asks for its page again each second."""

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from tiletune.autotune.runs.report import waiting
from tiletune.autotune.store.stats.runs import RunShape
from tiletune.autotune.store.studies import shape_key
from tiletune.autotune.values.mappings import Shape
from tiletune.service.api.parameters import Cursor
from tiletune.service.api.runs import RunId
from tiletune.service.dashboard import finding, run_results
from tiletune.service.dashboard.rendering import Paged, PageNumber, page_router, render

PAGE_RUNS = 30
PAGE_RESULTS = 100
_IMPLIED = ("kind", "kernel", "shapes", "entries", "device")
router = page_router()


@router.get("/runs")
def runs(request: Request, cursor: Cursor = None) -> Response:
    store = request.app.state.store
    page = store.queue.page(None, cursor, PAGE_RUNS)
    return render(
        request,
        "runs.html",
        page=page,
        cursor=cursor,
        workers=store.queue.workers(),
        waiting=waiting,
        tallies={run.id: run_results.listed_tally(store, run) for run in page.items},
    )


@router.get("/runs/{id}")
def run(request: Request, id: RunId, page: PageNumber = 1) -> Response:
    store = request.app.state.store
    if (found := store.queue.get(id)) is None:
        raise HTTPException(404, f"there is no run {id}")
    shapes, asked = run_results.shapes_of(store, found), found.request or {}
    table = Paged(shapes, page, PAGE_RESULTS)
    devices = {stored.device.name: stored.device for stored in store.devices()}

    def key_of(line: RunShape) -> str | None:
        """A shape that was only asked for may have no page yet."""
        is_stored = line.config or line.outcome not in run_results.NOT_REACHED
        device = devices.get(line.device) if is_stored else None
        return shape_key(line.kernel, Shape(line.shape), device) if device else None

    return render(
        request,
        "run.html",
        run=found,
        waiting=waiting(found, store.queue.workers(), request.app.state.worker_fault()),
        asked=asked,
        options={name: value for name, value in asked.items() if value and name not in _IMPLIED},
        tally=run_results.tally(shapes),
        table=table,
        kept=any(shape.outcome not in run_results.NOT_REACHED for shape in shapes),
        key_of=key_of,
        schemas=finding.schemas_of(request, (line.kernel for line in table.rows)),
    )
