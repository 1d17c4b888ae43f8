"""All winners at once, for programs that look them up in their own memory."""

import functools
import threading
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Query, Request, Response

from tiletune.autotune.exchange.document import around, study_text
from tiletune.autotune.store.revisions import Position
from tiletune.autotune.store.snapshots import place
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.records import Study
from tiletune.service.models.common import Text
from tiletune.service.responses import Piece, tagged_pieces

router = APIRouter(tags=["records"])


_shared_piece = functools.lru_cache(64)(Piece)


class _Entry(NamedTuple):
    place: tuple[Any, ...]
    text: Piece


class _KernelExport:
    """One kernel on one device. A request pays only for the shapes that changed since the last."""

    def __init__(self, store: Store, kernel: str, device: str) -> None:
        self._store, self._kernel, self._device = store, kernel, device
        self._lock = threading.Lock()
        self._position = Position()
        self._entries: dict[Study, _Entry] = {}

    def texts(self) -> list[Piece]:
        with self._lock:
            since, position = self._store.follow(self._position)
            while position != self._position:
                self._read(since)
                self._position = position
                since, position = self._store.follow(position)
                if since:  # else it was replaced meanwhile, and what was read is of two databases
                    break
            return [entry.text for entry in self._entries.values()]

    def _read(self, since: int) -> None:
        if not since:
            self._entries, self._position = {}, Position()
        after: int | None = since
        while after is not None:
            changes = self._store.changes(self._kernel, self._device, after)
            for study, record in changes.studies.items():
                if record:
                    self._entries[study] = _Entry(place(study), Piece(study_text(record)))
                else:
                    self._entries.pop(study, None)
            after = changes.next
        self._entries = dict(sorted(self._entries.items(), key=lambda item: item[1].place))


class LatestExport:
    """Follows a store. A kernel's winners on a device are read when they are first asked for."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._parts: dict[tuple[str, str], _KernelExport] = {}

    def pieces(self, kernel: str | None, device: str | None, studies: bool = True) -> list[Piece]:
        """Every rank of a job asks at the same moment, and they share one copy of each study's text."""
        wanted = sorted(p for p in self._store.tuned(kernel) if device in (None, p[1])) if studies else []
        parts = [self._parts.setdefault(each, _KernelExport(self._store, *each)) for each in wanted]
        texts = [text for part in parts for text in part.texts()]
        whole = around(self._store.snapshot_without_studies(kernel, device), texts)
        return [_shared_piece(each) if isinstance(each, str) else each for each in whole]


@router.get("/v1/winners", response_model=dict[str, Any])
def winners(
    request: Request,
    kernel: Text | None = None,
    device: Text | None = None,
    studies: Annotated[bool, Query(description="False gives only the kernels and devices.")] = True,
) -> Response:
    """Every winner, in the format of `tiletune export`. It is what programs with TILETUNE_URL read.

    `studies=false` gives only the kernels and devices. A name with no records gives an empty export.
    """
    return tagged_pieces(request, request.app.state.export.pieces(kernel or None, device or None, studies))
