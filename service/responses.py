"""JSON responses, and the ETag that saves a client from reading one twice."""

import hashlib
import json
from typing import Any

from fastapi import Request, Response


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        if isinstance(content, bytes):
            return content
        # ASCII escapes carry any text that a request can hold, half a surrogate pair included.
        return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


def tagged(request: Request, document: Any) -> Response:
    """`document`, or JSON that is already bytes, with an ETag; 304 where the client has it."""
    response = JsonResponse(document)
    tag = f'"{hashlib.blake2b(response.body, digest_size=12).hexdigest()}"'
    # no-cache: a cache must ask every time, or it would go on serving a withdrawn winner.
    headers = {"ETag": tag, "Cache-Control": "no-cache"}
    held = {text.strip().removeprefix("W/") for text in request.headers.get("if-none-match", "").split(",")}
    if held & {tag, "*"}:
        return Response(status_code=304, headers=headers)
    response.headers.update(headers)
    return response
