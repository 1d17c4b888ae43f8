"""JSON responses, and the ETag that saves a client from reading one twice."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

_PIECES_A_CHUNK = 256


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        # ASCII escapes carry any text that a request can hold, half a surrogate pair included.
        return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


def tagged(request: Request, document: Any) -> Response:
    """`document` with an ETag; 304 where the client has it."""
    response = JsonResponse(document)
    return _unless_held(request, response, [response.body])


def tagged_pieces(request: Request, pieces: Sequence[str]) -> Response:
    """The same for a long JSON text in ASCII. It is never joined: many clients may be reading it at once."""

    def chunks() -> Iterator[bytes]:
        for at in range(0, len(pieces), _PIECES_A_CHUNK):
            yield "".join(pieces[at : at + _PIECES_A_CHUNK]).encode("ascii")

    headers = {"Content-Length": str(sum(map(len, pieces)))}
    response = StreamingResponse(chunks(), headers=headers, media_type=JsonResponse.media_type)
    return _unless_held(request, response, chunks())


def _unless_held(request: Request, response: Response, body: Iterable[bytes | memoryview]) -> Response:
    digest = hashlib.blake2b(digest_size=12)
    for chunk in body:
        digest.update(chunk)
    tag = f'"{digest.hexdigest()}"'
    # no-cache: a cache must ask every time, or it would go on serving a withdrawn winner.
    headers = {"ETag": tag, "Cache-Control": "no-cache"}
    held = {text.strip().removeprefix("W/") for text in request.headers.get("if-none-match", "").split(",")}
    if held & {tag, "*"}:
        return Response(status_code=304, headers=headers)
    response.headers.update(headers)
    return response
