"""The overview, and a kernel's two pages: its shapes, and its knobs and failures."""

import itertools
from typing import Any

from fastapi import Request, Response

from tiletune.autotune.store.stats import summaries
from tiletune.autotune.store.stats.shapes import ShapeState
from tiletune.service.dashboard import finding, kernel_charts
from tiletune.service.dashboard.rendering import Paged, PageNumber, page_router, render
from tiletune.service.models.common import Text

MAX_PLOTTED = 150
PAGE_SHAPES = 50
router = page_router()


@router.get("/")
def overview(request: Request) -> Response:
    summaries = [group.summary for group in request.app.state.summaries.groups()]
    summaries.sort(key=lambda summary: summary.simulated)
    stored = {each.device.name: each for each in request.app.state.store.devices()}
    by_device = itertools.groupby(summaries, key=lambda summary: summary.device)
    devices = [(stored[name], list(kernels)) for name, kernels in by_device]
    return render(request, "overview.html", devices=devices, summaries=summaries)


@router.get("/shapes")
def shapes(
    request: Request,
    kernel: Text,
    device: Text | None = None,
    state: ShapeState | None = None,
    q: finding.Search = "",
    sort: summaries.SortKey = "latency",
    page: PageNumber = 1,
) -> Response:
    group, heading = _kernel(request, kernel, device)
    schema = finding.schema_of(request, kernel)
    rows = summaries.ordered(finding.search([group], schema, state, q), sort)
    marks = kernel_charts.marks(summaries.evenly(rows, MAX_PLOTTED), schema)
    limits = finding.limits_of(request, group.summary.device)
    return render(
        request,
        "shapes.html",
        **heading,
        schema=schema,
        state=state,
        q=q,
        sort=sort,
        table=Paged(rows, page, PAGE_SHAPES),
        plotted=len(marks) if len(rows) > MAX_PLOTTED else None,
        limits=limits,
        roofline=kernel_charts.roofline(marks, limits),
        speedups=kernel_charts.speedups(marks),
    )


@router.get("/knobs")
def knobs(request: Request, kernel: Text, device: Text | None = None) -> Response:
    group, heading = _kernel(request, kernel, device)
    store = request.app.state.store
    effects = store.stats.knob_effects(summaries.select([group]))
    failed = store.stats.failures(kernel, group.summary.device)
    return render(request, "knobs.html", **heading, effects=effects, failures=failed)


def _kernel(
    request: Request, kernel: str, device: str | None
) -> tuple[summaries.KernelShapes, dict[str, Any]]:
    """The group to show, and what the heading needs. With no device named, the first GPU is shown."""
    everywhere = sorted(request.app.state.summaries.groups(kernel), key=lambda group: group.summary.simulated)
    devices = [group.summary.device for group in everywhere]
    group = finding.one_group(request, kernel, device or next(iter(devices), None))
    return group, {"summary": group.summary, "devices": devices}
