"""The head of /docs: what holds for every route."""

from tiletune.autotune.values.fields import MAX_TEXT
from tiletune.service import limits
from tiletune.service.errors import CODES

_CAUSES = {
    400: "The body is not text.",
    401: "The token is missing or wrong.",
    403: "With no token set, the `Host` or `Origin` is not this machine's.",
    404: "The route, run or kernel is unknown. The code is `no_answer` where nothing answers a look-up.",
    405: "The route takes another method.",
    409: "The idempotency key was used for another request, the run has ended, or the service is read-only.",
    413: "The body is too large.",
    415: "The body's type is not `application/json`.",
    422: "The JSON, a field or a value is bad. `choices` lists the devices where one must be named.",
    429: "Too many runs are queued.",
    500: "A fault in tiletune. The log has its traceback.",
    503: "The database cannot be read or written.",
}
_ERRORS = "\n".join(f"| {status} | `{code}` | {_CAUSES[status]} |" for status, code in CODES.items())

DESCRIPTION = f"""
A page is `{{"items": […], "next": …}}`. Pass `next` as `cursor` until it is null. A filter that is left blank
matches everything. Every `GET` under `/v1` has an ETag, and answers `If-None-Match` with 304.

A refusal is `{{"error": {{"code": …, "message": …}}}}`.

| status | code | cause |
| --- | --- | --- |
{_ERRORS}

| limit | value |
| --- | --- |
| a body | {limits.MAX_BODY_BYTES // 2**20} MiB |
| look-ups in a batch | {limits.MAX_LOOKUPS:,} |
| items on a page | {limits.MAX_PAGE:,} |
| shapes in a run | {limits.MAX_RUN_SHAPES:,} |
| a size in a run's shape | {limits.MAX_SIZE:,} |
| the product of its three largest sizes | {limits.MAX_VOLUME:,} |
| a name or key | {MAX_TEXT} characters |
| queued runs | {limits.MAX_QUEUED_RUNS} |
"""
