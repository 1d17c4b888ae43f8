"""/v1/stats: the figures behind the dashboard."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import TypeAdapter

from tiletune.autotune.store.stats import summaries
from tiletune.autotune.store.stats.failures import Failures
from tiletune.autotune.store.stats.history import ShapeHistory
from tiletune.autotune.store.stats.knobs import KnobEffects
from tiletune.autotune.store.stats.shapes import ShapeRow, ShapeState
from tiletune.service.api.parameters import BLANK_IS_NONE, Cursor, Limit
from tiletune.service.dashboard import finding
from tiletune.service.models.common import Next, Text
from tiletune.service.responses import tagged

router = APIRouter(prefix="/v1/stats", tags=["stats"])
Filter = Annotated[Text | None, BLANK_IS_NONE]
Sort = Annotated[
    summaries.SortKey, Query(description="Rising, or falling after a `-`. `gain` is over the default.")
]


@dataclass(frozen=True)
class Overview:
    items: list[summaries.Summary]


@dataclass(frozen=True)
class Shapes:
    items: list[ShapeRow]
    total: int
    next: Next


_adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def _reply(request: Request, document: Any) -> Response:
    return tagged(request, _adapter(type(document)).dump_python(document, mode="json"))


@router.get("/overview", response_model=Overview, summary="What is tuned, stale or broken, and the gains")
def overview(request: Request, kernel: Filter = None, device: Filter = None) -> Response:
    groups = request.app.state.summaries.groups(kernel, device)
    return _reply(request, Overview([group.summary for group in groups]))


@router.get("/shapes", response_model=Shapes, summary="Shapes, with their winners, gains and states")
def shapes(
    request: Request,
    kernel: Filter = None,
    device: Filter = None,
    state: Annotated[ShapeState | None, BLANK_IS_NONE] = None,
    q: finding.Search = "",
    sort: Sort = "newest",
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    schema = finding.schema_of(request, kernel) if kernel else None
    rows = summaries.ordered(
        finding.search(request.app.state.summaries.groups(kernel, device), schema, state, q), sort
    )
    end = (cursor or 0) + limit
    return _reply(request, Shapes(rows[cursor:end], len(rows), str(end) if end < len(rows) else None))


@router.get("/shapes/{shape_key}", response_model=ShapeHistory, summary="Latency over time and environment")
def shape_history(request: Request, shape_key: Text) -> Response:
    """With the latest 200 verdicts. A `shape_key` is the same in every database."""
    return _reply(request, finding.known_history(request, shape_key))


@router.get("/failures", response_model=Failures, summary="Failures by status and cause")
def failures_by_cause(request: Request, kernel: Filter = None, device: Filter = None) -> Response:
    """The counts are exact. Causes come from the 10 newest studies with each status; `v_failures` has all."""
    return _reply(request, request.app.state.store.stats.failures(kernel, device))


@router.get("/knobs", response_model=KnobEffects, summary="What each knob's values cost")
def knobs(request: Request, kernel: Text, device: Filter = None) -> Response:
    """For each value, its best latency over the best with any value, in a sample of up to 50 shapes."""
    group = finding.one_group(request, kernel, device)
    return _reply(request, request.app.state.store.stats.knob_effects(summaries.select([group])))
