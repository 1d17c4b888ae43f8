"""The overview, and a kernel's two pages: its shapes, and its knobs and failures."""

import contextlib
import itertools
import shlex
from collections.abc import Sequence
from typing import Any

from fastapi import Request, Response

from tiletune.autotune.store.stats import summaries
from tiletune.autotune.store.stats.shapes import ShapeRow, ShapeState
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.schema import Schema
from tiletune.service.dashboard import finding, kernel_charts
from tiletune.service.dashboard.rendering import Paged, PageNumber, page_router, render
from tiletune.service.limits import MAX_RUN_SHAPES
from tiletune.service.models.common import Text

MAX_PLOTTED = 150
PAGE_SHAPES = 50
router = page_router()


@router.get("/")
def overview(request: Request) -> Response:
    store, groups = request.app.state.store, request.app.state.summaries.groups()
    summaries = [group.summary for group in groups]
    summaries.sort(key=lambda summary: summary.simulated)
    stored = {each.device.name: each for each in store.devices()}
    by_device = itertools.groupby(summaries, key=lambda summary: summary.device)
    devices = [(stored[name], list(kernels)) for name, kernels in by_device]
    return render(
        request,
        "overview.html",
        devices=devices,
        summaries=summaries,
        causes=[(group.summary, cause) for group in groups if (cause := _why_unchecked(request, group))],
        last_run=next(iter(store.queue.page(limit=1).items), None),
        database=shlex.quote(store.name.replace(":***@", "@")),
    )


def _why_unchecked(request: Request, group: summaries.KernelShapes) -> str:
    """One shape's reason, which is as a rule the whole kernel's. A graver state can hide `unchecked`."""
    for state in ("unchecked", "broken", "slower"):
        if getattr(group.summary, state):
            return request.app.state.store.stats.why_unchecked(summaries.select([group], state)[0])
    return ""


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
    try:
        found, slip = finding.search([group], schema, state, q), None
    except InputError as error:
        found, slip = summaries.select([group], state), str(error)
    rows = summaries.ordered(found, sort)
    marks = kernel_charts.marks(summaries.evenly(rows, MAX_PLOTTED), schema)
    limits = finding.limits_of(request, group.summary.device)
    return render(
        request,
        "shapes.html",
        422 if slip else 200,
        **heading,
        schema=schema,
        state=state,
        q=q,
        slip=slip,
        chosen=[] if slip else _to_validate(rows, schema) if len(rows) < len(group.shapes) else None,
        most_chosen=MAX_RUN_SHAPES,
        sort=sort,
        table=Paged(rows, page, PAGE_SHAPES),
        plotted=len(marks) if len(rows) > MAX_PLOTTED else None,
        limits=limits,
        roofline=kernel_charts.roofline(marks, limits),
        speedups=kernel_charts.speedups(marks),
    )


def _to_validate(rows: Sequence[ShapeRow], schema: Schema) -> list[Shape]:
    """Those that have had a winner, and that today's fields can name. One past the limit tells of more."""
    shapes: dict[Shape, None] = {}
    for row in rows:
        if row.state != "untuned" and len(shapes) <= MAX_RUN_SHAPES:
            with contextlib.suppress(InputError):
                shapes[schema.parse(row.shape)] = None
    return list(shapes)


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
