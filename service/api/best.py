"""Look-ups."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from starlette.exceptions import HTTPException

from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.values.errors import TiletuneError
from tiletune.service.api.parameters import current_winners, known_schema, query_fields, with_fields
from tiletune.service.errors import NoAnswerError, describe
from tiletune.service.models.answers import Answer, Answers, Lookup, Lookups
from tiletune.service.models.common import Text
from tiletune.service.responses import JsonResponse, tagged

router = APIRouter(tags=["look-ups"])


@router.get("/v1/best/{kernel}", response_model=Answer, openapi_extra=with_fields(m=512, n=4096, k=4096))
def best(
    request: Request,
    kernel: Annotated[Text, Path(openapi_examples={"gemm": {"value": "gemm"}})],
    device: Annotated[Text | None, Query(description="By default, the only one with records.")] = None,
    triton: Annotated[Text | None, Query(description="The version by which `stale` is judged.")] = None,
    kernel_version: Annotated[
        Text | None, Query(description="By default, the one that was last run.")
    ] = None,
) -> Response:
    """The best configuration known for a shape, with its evidence; 404 where there is none."""
    fields = query_fields(request, ("device", "triton", "kernel_version"))
    lookup = Lookup.model_construct(
        kernel=kernel, shape=fields, device=device, triton=triton, kernel_version=kernel_version
    )
    return tagged(request, _answer(request, current_winners(request), lookup))


@router.post("/v1/best", response_model=Answers)
def best_of_many(request: Request, body: Lookups) -> Response:
    """Many look-ups, answered in order. One that fails does not fail the others."""
    winners = current_winners(request)
    return JsonResponse({"items": [_outcome(request, winners, lookup) for lookup in body.items]})


def _outcome(request: Request, winners: WinnerLookup, lookup: Lookup) -> dict[str, Any]:
    try:
        return {"status": 200, "answer": _answer(request, winners, lookup), "error": None}
    except (TiletuneError, HTTPException) as error:
        status, refusal = describe(error)
        return {"status": status, "answer": None, "error": refusal}


def _answer(request: Request, winners: WinnerLookup, lookup: Lookup) -> dict[str, Any]:
    known_schema(winners, lookup.kernel)
    finding = winners.find(lookup.kernel, lookup.shape, lookup.device, lookup.triton, lookup.kernel_version)
    answer = finding.answer
    request.app.state.metrics.lookups.labels(answer.match if answer else "none").inc()
    if finding.absence:
        raise NoAnswerError(f"{lookup.kernel}: {finding.absence}")
    if answer is None:
        place = f" on {lookup.device}" if lookup.device else ""
        tuned = f"devices with records: {', '.join(winners.devices(lookup.kernel)) or 'none'}"
        near = " or one near it" if winners.schema(lookup.kernel, lookup.kernel_version).nearest else ""
        raise NoAnswerError(f"{lookup.kernel} has no winner for that shape{near}{place} ({tuned})")
    return answer.to_json()
