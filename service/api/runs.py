"""Starting, following and cancelling runs."""

import math
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Header, Path, Request, Response
from starlette.exceptions import HTTPException

from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.runs import report
from tiletune.autotune.runs.request import RunRequest
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import MAX_INT
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.releases import check_release
from tiletune.autotune.values.runs import RunState
from tiletune.autotune.values.schema import Schema
from tiletune.service.api.parameters import BLANK_IS_NONE, Cursor, Fields, Limit, current_winners, cursor_text
from tiletune.service.guard import may_change_runs
from tiletune.service.limits import MAX_QUEUED_RUNS, MAX_SIZE, MAX_VOLUME
from tiletune.service.models import runs as models
from tiletune.service.models.common import Text
from tiletune.service.responses import JsonResponse, tagged

router = APIRouter(tags=["runs"])
RunId = Annotated[int, Path(ge=0, le=MAX_INT, examples=[1])]
_EXAMPLES: dict[str, Any] = {
    "validate": {"summary": "Check every stored winner again", "value": {"kind": "validate"}},
    "tune": {
        "summary": "Tune one shape",
        "value": {"kind": "tune", "kernel": "gemm", "shapes": [{"m": 64, "n": 256, "k": 256}], "budget": 20},
    },
}


@router.post("/v1/runs", status_code=202, response_model=models.Run, dependencies=[Depends(may_change_runs)])
def start_run(
    request: Request,
    body: Annotated[models.NewRun, Body(openapi_examples=_EXAMPLES)],
    idempotency_key: Annotated[
        Text | None, Header(description="A request repeated with the same key starts one run.")
    ] = None,
) -> Response:
    """Queues a run. It is kept in the database, so it outlives the service and any worker."""
    asked, runs = _run_request(current_winners(request), body), request.app.state.store.queue
    run_id = runs.submit(asked.to_json(), idempotency_key or None, MAX_QUEUED_RUNS)
    return JsonResponse(_document(request, run_id), 202, {"Location": f"/v1/runs/{run_id}"})


@router.get("/v1/runs", response_model=models.Runs)
def list_runs(
    request: Request,
    state: Annotated[RunState | None, BLANK_IS_NONE] = None,
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """Runs, newest first, those made on the command line too."""
    runs = request.app.state.store.queue
    page, workers = runs.page(state, cursor, limit), runs.workers()
    items = [report.summary(run, workers, request.app.state.worker_fault()) for run in page.items]
    return tagged(request, {"items": items, "next": cursor_text(page.next)})


@router.get("/v1/runs/{id}", response_model=models.Run)
def get_run(request: Request, id: RunId) -> Response:
    """A run's state, progress and results."""
    return tagged(request, _document(request, id))


@router.post("/v1/runs/{id}/cancel", response_model=models.Run, dependencies=[Depends(may_change_runs)])
def cancel_run(request: Request, id: RunId) -> Response:
    """Stops a run, and keeps what it has measured. 409 for one that is done or has failed."""
    runs = request.app.state.store.queue
    _document(request, id)
    runs.cancel(id)
    return JsonResponse(_document(request, id))


def _document(request: Request, run_id: int) -> dict[str, Any]:
    runs = request.app.state.store.queue
    if (run := runs.get(run_id)) is None:
        raise HTTPException(404, f"there is no run {run_id}")
    return report.whole(run, runs.workers(), request.app.state.worker_fault())


def _run_request(lookup: WinnerLookup, body: models.NewRun) -> RunRequest:
    if body.kind == "tune" and not (body.kernel and body.shapes):
        raise InputError("a tune run needs kernel and shapes")
    if body.kind == "tune" and body.retune:
        raise InputError("retune is for a validation")
    if body.kind == "validate" and (body.budget or body.strategy):
        raise InputError("budget and strategy are for a tune run")
    if body.shapes and body.kernel is None:
        raise InputError("shapes need a kernel")
    check_release(body.triton)
    shapes: list[Shape] = []
    if body.kernel is not None:
        schema = lookup.schema(body.kernel)
        shapes = [_shape(schema, fields, index) for index, fields in enumerate(body.shapes or ())]
    return RunRequest(shapes=tuple(dict.fromkeys(shapes)), **body.model_dump(exclude={"shapes"}))


def _shape(schema: Schema, fields: Fields, index: int) -> Shape:
    """Refuses what no device could hold. Whether the rest fits is for the worker's device to say."""
    try:
        shape = schema.parse(fields)
    except InputError as error:
        raise InputError(f"shapes.{index}: {error}") from None
    values = (shape.get(name) for name in schema.sizes)
    sizes = [max(v) if isinstance(v, tuple) else v for v in values if isinstance(v, int | tuple)]
    if max(sizes, default=0) > MAX_SIZE or math.prod(sorted(sizes)[-3:]) > MAX_VOLUME:
        limits = f"{MAX_SIZE} for one size, and {MAX_VOLUME} for the product of the three largest"
        raise InputError(f"shapes.{index} is too large: the limit is {limits}")
    return shape
