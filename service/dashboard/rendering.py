"""From a template to a response. Everything is escaped, and a page may load only this service's files."""

import math
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar
from urllib.parse import urlencode

import jinja2
from fastapi import APIRouter, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from tiletune.autotune.values.errors import TiletuneError
from tiletune.service import errors
from tiletune.service.dashboard import assets, formats, run_results

T = TypeVar("T")
PageNumber = Annotated[int, Query(ge=1)]

# Plotly adds an empty <style> and fills it by script, and draws a heat map as a data: image.
_EMPTY_STYLE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_STYLE}; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def link(path: str, query: Mapping[str, Any] | None = None, **changes: Any) -> str:
    """A parameter that is None or empty is left out."""
    kept = {name: value for name, value in {**(query or {}), **changes}.items() if value not in (None, "")}
    return f"{path}?{urlencode(kept)}" if kept else path


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(
    link=link,
    good_outcomes=run_results.GOOD,
    fmt=formats,
    log2=math.log2,
    asset=assets.asset_url,
    plotly_style_ids=assets.plotly_style_ids,
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"default": vars, "separators": (",", ":")}


def load_templates() -> None:
    """Compiling takes longer than any page, so it is not left to the first visitor."""
    for name in _TEMPLATES.list_templates():
        _TEMPLATES.get_template(name)
    assets.plotly_style_ids()


def render(request: Request, template: str, status_code: int = 200, **context: Any) -> HTMLResponse:
    """A template's `here(name=value)` is the page's own address, with those parameters changed."""

    def here(**changes: Any) -> str:
        return link(request.url.path, request.query_params, **{"page": None, **changes})

    page = _TEMPLATES.get_template(template).render(
        here=here, read_only=request.app.state.read_only, fault=request.app.state.worker_fault(), **context
    )
    return HTMLResponse(page.encode(errors="replace"), status_code, _HEADERS)


@dataclass(frozen=True)
class Paged(Generic[T]):
    """One page of a table. A number past the end gives the last page, since tables shrink."""

    everything: Sequence[T]
    asked: int
    size: int

    @property
    def pages(self) -> int:
        return max(1, math.ceil(len(self.everything) / self.size))

    @property
    def number(self) -> int:
        return min(self.asked, self.pages)

    @property
    def rows(self) -> Sequence[T]:
        return self.everything[(self.number - 1) * self.size : self.number * self.size]


def _error_page(request: Request, error: Exception) -> Response:
    status, body = errors.describe(error)
    return render(request, "error.html", status, message=body["message"], status=status)


def not_found(request: Request, error: Exception) -> Response:
    """A browser at an address that no route has gets a page. Programs, and the API's routes, get JSON."""
    if "text/html" not in request.headers.get("accept", "") or request.url.path.startswith("/v1/"):
        return errors.error_response(error)
    return _error_page(request, HTTPException(404, f"there is no page at {request.url.path[:200]}"))


class _PageRoute(APIRoute):
    """Shows a refusal as a page, with the status and the words that the API would give."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def showing_errors(request: Request) -> Response:
            try:
                return await handle(request)
            except (HTTPException, RequestValidationError, TiletuneError) as error:
                return _error_page(request, error)

        return showing_errors


def page_router() -> APIRouter:
    return APIRouter(route_class=_PageRoute, include_in_schema=False)
