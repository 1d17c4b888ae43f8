"""Who may ask, and how much they may send."""

import hmac
import ipaddress
import re
from typing import Annotated
from urllib.parse import quote

from fastapi import Depends, Request, Response
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tiletune.service import sign_in
from tiletune.service.errors import error_response
from tiletune.service.limits import MAX_BODY_BYTES

_BEARER = HTTPBearer(auto_error=False, description="TILETUNE_TOKEN, where the service has one.")
_PORT = re.compile(r":\d+$")
_NEEDS_TOKEN = "this needs the header Authorization: Bearer <TILETUNE_TOKEN>"
_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_OPEN_PATHS = ("/healthz", sign_in.PATH)
_TOO_LARGE = f"the body is too large: the limit is {MAX_BODY_BYTES} bytes"


def is_loopback(host: str) -> bool:
    """Judged by the text alone: a name that resolves to this machine now may be anyone's."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def may_read(request: Request) -> bool:
    state = request.app.state
    if state.token is None or state.public_reads:
        return True
    return _bears(request, state.token) or sign_in.is_signed_in(request, state.token)


def _bears(request: Request, token: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), token.encode())


class Guard:
    """Refuses a stranger, a foreign Host, and a body that is too large or not JSON, before any route."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (response := self._refused(Request(scope))):
            await response(scope, receive, send)
        else:
            await self.app(scope, _limited(receive), send)

    def _refused(self, request: Request) -> Response | None:
        path, query = request.scope["path"], request.scope["query_string"].decode("latin-1")
        if path in _OPEN_PATHS or may_read(request):
            refusal = self._refusal(request)
            return error_response(refusal) if refusal else None
        if request.method == "GET" and "text/html" in request.headers.get("accept", ""):
            return sign_in.form(request, 401, f"{quote(path)}?{query}" if query else quote(path))
        return error_response(HTTPException(401, _NEEDS_TOKEN, _CHALLENGE))

    def _refusal(self, request: Request) -> HTTPException | None:
        headers = request.headers
        # A site that points its own name at 127.0.0.1 passes the browser's origin check, but not this one.
        if request.app.state.token is None and not is_loopback(_PORT.sub("", headers.get("host", ""))):
            return HTTPException(403, "without TILETUNE_TOKEN, the service answers only as localhost")
        if request.method != "POST":
            return None
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return HTTPException(413, _TOO_LARGE)
        if request.scope["path"] == sign_in.PATH:
            return None
        # A form cannot send JSON, and another site's script needs a preflight for it, which is never granted.
        media_type = headers.get("content-type", "application/json").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            return HTTPException(415, "send JSON, with the header Content-Type: application/json")
        return None


def _limited(receive: Receive) -> Receive:
    """A chunked body states no length, so it is counted as it comes."""
    size = 0

    async def counting() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)
        return message

    return counting


async def may_change_runs(request: Request, _: Annotated[object, Depends(_BEARER)]) -> None:
    """The token; or else this machine's user or a signed-in browser, but not a page from another site."""
    token: str | None = request.app.state.token
    if token is None or not _bears(request, token):
        if token is not None and not sign_in.is_signed_in(request, token):
            raise HTTPException(401, _NEEDS_TOKEN, _CHALLENGE)
        if _is_from_elsewhere(request):
            raise HTTPException(403, "a page on another site cannot start or cancel a run")
    if request.app.state.read_only:
        message = "this service reads an export, or a database that it cannot write to, and takes no runs"
        raise HTTPException(409, f"{message}; `tiletune import` merges an export into a database")


def _is_from_elsewhere(request: Request) -> bool:
    """A proxy may change the scheme and the Host, so the browser's own word comes first."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] != "same-origin"
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
