"""Puts the service together. Imports neither torch nor Triton, and never a user's file."""

from collections.abc import Callable

from fastapi import FastAPI

from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.store.store import Store
from tiletune.service import dashboard, errors, sign_in
from tiletune.service.api import best, diff, docs, health, records, runs, winners
from tiletune.service.description import DESCRIPTION
from tiletune.service.guard import Guard
from tiletune.service.metrics import Meter, Metrics
from tiletune.service.models.common import Refusal


def create_app(
    store: Store,
    *,
    token: str | None = None,
    public_reads: bool = False,
    read_only: bool = False,
    worker_fault: Callable[[], str | None] = lambda: None,
) -> FastAPI:
    """The service over an open store. With no `token` it answers only under a loopback Host."""
    app = FastAPI(
        title="tiletune",
        version="1",
        summary="Kernel configurations that were seen to give the right result, with the evidence.",
        description=DESCRIPTION,
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": Refusal, "description": "Refused, with the cause."}},
    )
    app.state.store = store
    app.state.lookup = WinnerLookup(store)
    app.state.export = winners.LatestExport(store)
    app.state.token = token
    app.state.public_reads = public_reads
    app.state.read_only = read_only
    app.state.worker_fault = worker_fault
    app.state.metrics = Metrics()
    errors.install(app)
    app.add_middleware(Guard)
    app.add_middleware(Meter, metrics=app.state.metrics)
    for routes in (health, best, records, winners, diff, runs, docs, sign_in):
        app.include_router(routes.router)
    dashboard.install(app)
    return app
