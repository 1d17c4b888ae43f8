"""A shape's page."""

import math
import shlex
from collections import Counter

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from tiletune.autotune.store.stats.history import ShapeHistory, StudyHistory
from tiletune.autotune.store.stats.shapes import ShapeRow
from tiletune.autotune.values.mappings import spell
from tiletune.autotune.values.records import Status
from tiletune.autotune.values.schema import Schema
from tiletune.service.dashboard import finding, formats, shape_charts
from tiletune.service.dashboard.rendering import Paged, PageNumber, page_router, render
from tiletune.service.models.common import Text

PAGE_TRIALS = 30
router = page_router()


@router.get("/shapes/{shape_key}")
def shape(
    request: Request,
    shape_key: Text,
    study: int | None = None,
    x: Text | None = None,
    y: Text | None = None,
    along: Text | None = None,
    status: Status | None = None,
    page: PageNumber = 1,
) -> Response:
    history = finding.known_history(request, shape_key)
    row, store = history.standing, request.app.state.store
    schema = finding.schema_of(request, row.kernel)
    served = _study(history, row.study_id)
    shown = _study(history, study or store.stats.search_behind(row) or row.study_id)
    trials = store.stats.study_trials(shown.study_id)
    evidence = trials if shown is served else store.stats.study_trials(served.study_id)
    axes = shape_charts.choose_axes(trials, schema, y, x, along)
    withdrawn = set(history.withdrawn)
    landscape = shape_charts.Landscape(trials, schema, row.config, withdrawn)
    listed = [trial for trial in trials if status in (None, trial.status)]
    listed.sort(key=lambda trial: (not trial.ok, trial.latency_us or math.inf))
    return render(
        request,
        "shape.html",
        row=row,
        schema=schema,
        history=history,
        served=served,
        shown=shown,
        winner=next(
            (t for t in evidence if (t.config, t.measured_at) == (row.config, row.measured_at)), None
        ),
        snippets=_snippets(request, row, schema),
        why_unchecked=store.stats.why_unchecked(row) if row.state == "unchecked" else "",
        axes=axes,
        heat_map=landscape.heat_map(axes.y, axes.x) if axes.y and axes.x else None,
        curve=landscape.curve(axes.along) if axes.along else None,
        timeline=shape_charts.timeline(history),
        status=status,
        withdrawn=withdrawn,
        statuses=Counter(trial.status for trial in trials),
        knobs=list(formats.in_order({knob: None for trial in trials for knob in trial.config}, schema)),
        table=Paged(listed, page, PAGE_TRIALS),
    )


def _study(history: ShapeHistory, study_id: int) -> StudyHistory:
    for era in history.studies:
        if era.study_id == study_id:
            return era
    raise HTTPException(404, "this shape has no such study")


def _snippets(request: Request, row: ShapeRow, schema: Schema) -> list[str]:
    """The command asks this service, so it works on any machine that can see the page."""
    if row.config is None:
        return []
    fields = (f"{name}={spell(value)}" for name, value in row.shape.items())
    options = "--device", row.device, "--db", str(request.base_url).rstrip("/")
    best = shlex.join(["tiletune", "best", row.kernel, *fields, *options])
    return [f"config={formats.in_order(row.config, schema)!r}", best]
