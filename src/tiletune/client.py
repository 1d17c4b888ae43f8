"""A small typed client for the service."""

import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self
from urllib.parse import quote

import httpx

from tiletune.autotune.values.errors import TiletuneError
from tiletune.autotune.values.mappings import spell
from tiletune.autotune.values.tokens import authorization
from tiletune.service.models.answers import Answer, Answers
from tiletune.service.models.diff import Diff
from tiletune.service.models.records import Device, Devices, Kernel, Kernels, Trial, Trials
from tiletune.service.models.runs import Run, Runs

_POLL_S = 0.25


class ServiceError(TiletuneError):
    """The service refused a request, or gave no answer, in which case `status` is None."""

    def __init__(self, message: str, status: int | None = None, code: str = "unavailable") -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class Client:
    """Talks to `tiletune serve` at `url`. `token` defaults to TILETUNE_TOKEN."""

    def __init__(self, url: str, *, token: str | None = None, timeout_s: float = 30.0) -> None:
        self._http = httpx.Client(base_url=url, headers=authorization(token), timeout=timeout_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def best(
        self,
        kernel: str,
        /,
        *,
        device: str | None = None,
        triton: str | None = None,
        kernel_version: str | None = None,
        **shape: Any,
    ) -> Answer | None:
        """The answer for a shape, or None where nothing is stored or passed. An unknown kernel raises."""
        try:
            path = f"/v1/best/{quote(kernel, safe='')}"
            asker = {"device": device, "triton": triton, "kernel_version": kernel_version}
            return Answer(**self._get(path, shape | asker))
        except ServiceError as error:
            if error.code == "no_answer":
                return None
            raise

    def best_many(
        self,
        kernel: str,
        shapes: Iterable[Mapping[str, Any]],
        *,
        device: str | None = None,
        triton: str | None = None,
        kernel_version: str | None = None,
    ) -> list[Answer | None]:
        """`best` for each shape, in one request."""
        asker = {"device": device, "triton": triton, "kernel_version": kernel_version}
        lookups = [{"kernel": kernel, "shape": shape, **asker} for shape in shapes]
        items = Answers(**self._send("POST", "/v1/best", json={"items": lookups})).items
        for index, item in enumerate(items):
            if item.error and item.error.code != "no_answer":
                raise ServiceError(f"shapes[{index}]: {item.error.message}", item.status, item.error.code)
        return [item.answer for item in items]

    def kernels(self) -> list[Kernel]:
        return Kernels(**self._get("/v1/kernels")).items

    def devices(self) -> list[Device]:
        return Devices(**self._get("/v1/devices")).items

    def trials(self, kernel: str | None = None, **filters: Any) -> Iterator[Trial]:
        """Every trial that matches `status`, `run`, `device` and shape fields, over all pages."""
        for page in self._pages("/v1/trials", {"kernel": kernel, **filters}):
            yield from Trials(**page).items

    def diff(self, old: str | None = None, new: str | None = None, **filters: str) -> Diff:
        """What changed between two sets of versions, by default the last two. Filters: `kernel`, `device`."""
        return Diff(**self._get("/v1/diff", {"old": old, "new": new, **filters}))

    def runs(self, state: str | None = None) -> Iterator[Run]:
        """Newest first, and without their results, which `run` gives."""
        for page in self._pages("/v1/runs", {"state": state}):
            yield from Runs(**page).items

    def run(self, run_id: int) -> Run:
        return Run(**self._get(f"/v1/runs/{run_id}"))

    def tune(self, kernel: str, shapes: Sequence[Mapping[str, Any]], **options: Any) -> Run:
        """Queues a sweep. Options: `budget`, `strategy`, `device`, `triton`, `idempotency_key`."""
        return self._start(kind="tune", kernel=kernel, shapes=shapes, **options)

    def validate(
        self, kernel: str | None = None, shapes: Sequence[Mapping[str, Any]] = (), **options: Any
    ) -> Run:
        """Queues a validation. Options: `retune`, `device`, `triton`, `idempotency_key`."""
        return self._start(kind="validate", kernel=kernel, shapes=shapes, **options)

    def cancel(self, run_id: int) -> Run:
        return Run(**self._send("POST", f"/v1/runs/{run_id}/cancel"))

    def wait(self, run_id: int, timeout_s: float | None = None) -> Run:
        """The run, once it is done, failed or cancelled. Raises TimeoutError, and leaves it running."""
        started = time.monotonic()
        while (run := self.run(run_id)).state in ("queued", "running"):
            if timeout_s is not None and time.monotonic() - started > timeout_s:
                raise TimeoutError(f"run {run_id} is still {run.state}: {run.waiting or run.progress.note}")
            time.sleep(_POLL_S)
        return run

    def _start(self, idempotency_key: str | None = None, **body: Any) -> Run:
        request = {"json": body, "headers": {"Idempotency-Key": idempotency_key or uuid.uuid4().hex}}
        try:
            return Run(**self._send("POST", "/v1/runs", **request))
        except ServiceError as error:
            if error.status is not None:
                raise
            # Only the reply may have been lost. The key makes it safe to ask again.
            return Run(**self._send("POST", "/v1/runs", **request))

    def _pages(self, path: str, query: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        yield (page := self._get(path, query))
        while page["next"] is not None:
            yield (page := self._get(path, {**query, "cursor": page["next"]}))

    def _get(self, path: str, query: Mapping[str, Any] | None = None) -> dict[str, Any]:
        given = {name: spell(value) for name, value in (query or {}).items() if value is not None}
        return self._send("GET", path, params=given)

    def _send(self, method: str, path: str, **request: Any) -> dict[str, Any]:
        try:
            response = self._http.request(method, path, **request)
        except httpx.HTTPError as error:
            raise ServiceError(f"no answer from {self._http.base_url}: {error}") from error
        try:
            document = response.json()
            if response.is_success:
                return document
            raise ServiceError(document["error"]["message"], response.status_code, document["error"]["code"])
        except (ValueError, KeyError, TypeError):
            message = f"{response.url} answered {response.status_code}, but not as tiletune's service does"
            raise ServiceError(message, response.status_code) from None
