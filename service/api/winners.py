"""All winners at once, for programs that look them up in their own memory."""

import threading
import time
from typing import Any

from fastapi import APIRouter, Request, Response

from tiletune.autotune.exchange.document import to_text
from tiletune.autotune.store.store import Store
from tiletune.service.models.common import Text
from tiletune.service.responses import tagged

router = APIRouter(tags=["records"])
# A baseline is stored without a new revision, so a copy is not kept for ever.
_KEPT_S = 30.0


class LatestExport:
    """Every rank of a job asks at the same moment, and one export serves them all."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._filters: tuple[str | None, str | None] | None = None
        self._revision = 0
        self._until = 0.0
        self._body = b""

    def body(self, kernel: str | None, device: str | None) -> bytes:
        """No older than the question. A sweep writes on meanwhile, so those who wait take a newer one."""
        asked_at = self._store.revision()
        with self._lock:
            is_old = self._revision < asked_at or time.monotonic() > self._until
            if is_old or self._filters != (kernel, device):
                revision = self._store.revision()
                self._body = b"".join(map(str.encode, to_text(self._store.snapshot(kernel, device))))
                self._filters, self._revision = (kernel, device), revision
                self._until = time.monotonic() + _KEPT_S
            return self._body


@router.get("/v1/winners", response_model=dict[str, Any])
def winners(request: Request, kernel: Text | None = None, device: Text | None = None) -> Response:
    """Every winner, in the format of `tiletune export`. It is what `tiletune.preload(url)` reads."""
    return tagged(request, request.app.state.export.body(kernel or None, device or None))
