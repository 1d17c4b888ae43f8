"""All winners at once, for programs that look them up in their own memory."""

import threading
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response

from tiletune.autotune.exchange.document import around, study_text
from tiletune.autotune.store.snapshots import place
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.records import Study
from tiletune.service.models.common import Text
from tiletune.service.responses import tagged_pieces

router = APIRouter(tags=["records"])


class _Entry(NamedTuple):
    place: tuple[Any, ...]
    text: str


class LatestExport:
    """Follows a store by its revision, so a request pays only for the shapes that changed since the last."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._revision = 0
        self._entries: dict[Study, _Entry] = {}

    def pieces(self, kernel: str | None, device: str | None) -> list[str]:
        """Every rank of a job asks at the same moment, and they share one copy of each study's text."""
        with self._lock:
            self._catch_up()
            texts = (
                entry.text
                for study, entry in self._entries.items()
                if kernel in (None, study.kernel) and device in (None, study.device.name)
            )
            return list(around(self._store.snapshot_without_studies(kernel, device), texts))

    def _catch_up(self) -> None:
        revision = self._store.revision()
        if revision < self._revision:  # the database was restored or replaced
            self._entries, self._revision = {}, 0
        if revision == self._revision:
            return
        while self._revision < revision:
            changes = self._store.changes(self._revision)
            if changes.revision <= self._revision:  # restored meanwhile, so `revision` may never come
                self._entries, self._revision, revision = {}, 0, changes.revision
                continue
            for study, record in changes.studies.items():
                if record:
                    self._entries[study] = _Entry(place(study), study_text(record))
                else:
                    self._entries.pop(study, None)
            self._revision = changes.revision
        self._entries = dict(sorted(self._entries.items(), key=lambda item: item[1].place))


@router.get("/v1/winners", response_model=dict[str, Any])
def winners(request: Request, kernel: Text | None = None, device: Text | None = None) -> Response:
    """Every winner, in the format of `tiletune export`. It is what `tiletune.preload(url)` reads."""
    return tagged_pieces(request, request.app.state.export.pieces(kernel or None, device or None))
