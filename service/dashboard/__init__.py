"""The dashboard's pages, and the /v1/stats routes that give the same figures as JSON."""

from fastapi import FastAPI

from tiletune.service.dashboard import (
    assets,
    diff_page,
    kernel_pages,
    rendering,
    run_pages,
    shape_page,
    stats,
)


def install(app: FastAPI) -> None:
    """Needs `app.state.store` and `app.state.lookup`."""
    app.state.summaries = app.state.store.stats.summaries()
    rendering.load_templates()
    app.add_exception_handler(404, rendering.not_found)
    for routes in (stats, kernel_pages, shape_page, run_pages, diff_page, assets):
        app.include_router(routes.router)
