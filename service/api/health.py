"""For load balancers and Prometheus."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tiletune.autotune.values.errors import StoreError
from tiletune.service.guard import may_read
from tiletune.service.metrics import Metrics
from tiletune.service.responses import JsonResponse

router = APIRouter(tags=["operations"])


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz", response_model=dict[str, str])
def health(request: Request) -> Response:
    """200 while the database can be read, and 503 while it cannot."""
    try:
        request.app.state.store.revision()
    except StoreError:
        if may_read(request):
            raise
        raise StoreError("the database cannot be read") from None  # the cause names a path or a host
    return JsonResponse({"status": "ok"})


@router.get("/metrics", response_class=PlainTextResponse)
def prometheus(request: Request) -> Response:
    """Requests, look-ups, winners, runs and workers, in Prometheus's text format."""
    metrics: Metrics = request.app.state.metrics
    runs = request.app.state.store.queue
    for state, count in runs.counts().items():
        metrics.runs.labels(state).set(count)
    metrics.workers.set(len(runs.workers()))
    metrics.winners.summaries = [group.summary for group in request.app.state.summaries.groups()]
    return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)
