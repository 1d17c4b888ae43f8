"""Every refusal has one shape: `{"error": {"code": …, "message": …}}`."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tiletune.autotune.values.errors import QueueFullError, RunConflictError, StoreError, TiletuneError
from tiletune.service.responses import JsonResponse

CODES = {
    400: "bad_request",
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    409: "conflict",
    413: "too_large",
    415: "not_json",
    422: "invalid",
    429: "queue_full",
    500: "internal",
    503: "unavailable",
}
_FAULTS_SHOWN = 3


class NoAnswerError(TiletuneError):
    """The question was sound, and nothing stored answers it."""


_STATUSES = {NoAnswerError: 404, RunConflictError: 409, QueueFullError: 429, StoreError: 503}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status for an exception, and the `error` object that goes with it."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, str(error.detail)
    elif isinstance(error, RequestValidationError):
        status, message = 422, "; ".join(map(_fault, error.errors()[:_FAULTS_SHOWN]))
    elif isinstance(error, TiletuneError):
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 422)
        message = str(error)
    else:
        status, message = 500, "the service failed; its log has the cause"
    choices = {"choices": list(error.choices)} if hasattr(error, "choices") else {}
    code = "no_answer" if isinstance(error, NoAnswerError) else CODES.get(status, "error")
    return status, {"code": code, "message": message, **choices}


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    return JsonResponse({"error": body}, status, error.headers if isinstance(error, HTTPException) else None)


def install(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (HTTPException, RequestValidationError, TiletuneError, Exception):
        app.add_exception_handler(kind, handle)


def _fault(fault: Mapping[str, Any]) -> str:
    if fault["type"] == "json_invalid":
        return f"the body is not JSON: {fault['ctx']['error']} at character {fault['loc'][-1]}"
    place = ".".join(str(part)[:80] for part in fault["loc"][1:] or fault["loc"])
    return f"{place}: {fault['msg'].removeprefix('Value error, ')}"
