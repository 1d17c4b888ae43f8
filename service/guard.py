"""Who may ask, and how much they may send."""

import hmac
import ipaddress
import re
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tiletune.service.errors import error_response
from tiletune.service.limits import MAX_BODY_BYTES

_BEARER = HTTPBearer(auto_error=False, description="TILETUNE_TOKEN, where the service has one.")
_PORT = re.compile(r":\d+$")
_TOO_LARGE = f"the body is too large: the limit is {MAX_BODY_BYTES} bytes"


def is_loopback(host: str) -> bool:
    """Judged by the text alone: a name that resolves to this machine now may be anyone's."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


class Guard:
    """Refuses a foreign Host, and a body that is too large or is not JSON, before a route reads it."""

    def __init__(self, app: ASGIApp, any_host: bool) -> None:
        self.app = app
        self.any_host = any_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope["method"], Headers(scope=scope))):
            await error_response(refusal)(scope, receive, send)
        else:
            await self.app(scope, _limited(receive), send)

    def _refusal(self, method: str, headers: Headers) -> HTTPException | None:
        # A site that points its own name at 127.0.0.1 passes the browser's origin check, but not this one.
        if not self.any_host and not is_loopback(_PORT.sub("", headers.get("host", ""))):
            return HTTPException(403, "without TILETUNE_TOKEN, the service answers only as localhost")
        if method != "POST":
            return None
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return HTTPException(413, _TOO_LARGE)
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


async def may_change_runs(
    request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]
) -> None:
    """The token where there is one; otherwise, anyone on this machine but a page from another site."""
    token: str | None = request.app.state.token
    if token is None:
        own = f"{request.scope['scheme']}://{request.headers['host']}"
        if request.headers.get("origin", own) != own or request.headers.get("sec-fetch-site") == "cross-site":
            raise HTTPException(403, "a page on another site cannot start or cancel a run")
    elif bearer is None or not hmac.compare_digest(bearer.credentials.encode("latin-1"), token.encode()):
        message = "starting or cancelling a run needs the header Authorization: Bearer <TILETUNE_TOKEN>"
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
    if request.app.state.read_only:
        raise HTTPException(
            409, "this service reads an export, and takes no runs; `tiletune import` it first"
        )
