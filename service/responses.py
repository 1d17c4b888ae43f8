"""JSON responses, and the ETag that saves a client from reading one twice."""

import asyncio
import hashlib
import json
import zlib
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

_CHUNK_BYTES = 65_536
_WORTH_PACKING_BYTES = 2048


class Piece:
    """Part of a reply that is kept for long. A large one is kept compressed, in about a fifth of the room."""

    __slots__ = ("size", "stored")

    def __init__(self, text: str) -> None:
        plain = text.encode("ascii")
        self.size = len(plain)
        self.stored = zlib.compress(plain, 1) if self.size >= _WORTH_PACKING_BYTES else plain

    def plain(self) -> bytes:
        return zlib.decompress(self.stored) if self.size >= _WORTH_PACKING_BYTES else self.stored


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        # ASCII escapes carry any text that a request can hold, half a surrogate pair included.
        return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


def tagged(request: Request, document: Any) -> Response:
    """`document` with an ETag; 304 where the client has it."""
    response = JsonResponse(document)
    return _unless_held(request, response, [response.body])


def tagged_pieces(request: Request, pieces: Sequence[Piece]) -> Response:
    """The same for a long JSON text in ASCII. It is never joined: many clients may be reading it at once."""
    headers = {"Content-Length": str(sum(piece.size for piece in pieces))}
    response = StreamingResponse(_sent(pieces), headers=headers, media_type=JsonResponse.media_type)
    return _unless_held(request, response, (piece.stored for piece in pieces))


def _chunks(pieces: Sequence[Piece]) -> Iterator[bytes]:
    start = size = 0
    for end, piece in enumerate(pieces, 1):
        size += piece.size
        if size >= _CHUNK_BYTES or end == len(pieces):
            yield b"".join(map(Piece.plain, pieces[start:end]))
            start, size = end, 0


async def _sent(pieces: Sequence[Piece]) -> AsyncIterator[bytes]:
    """A plain iterator would be run in a thread, at a cost for every chunk."""
    for chunk in _chunks(pieces):
        yield chunk
        await asyncio.sleep(0)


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
