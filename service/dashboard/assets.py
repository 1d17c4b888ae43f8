"""Styles and scripts. Plotly's comes from the installed package, whose Python side is never imported."""

import functools
import importlib.util
import mmap
import re
from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException

router = APIRouter(include_in_schema=False)
_PLOTLY = "plotly.min.js"
_MAP_STYLE = re.compile(rb'\.id="([0-9a-f]{64})"')


@functools.cache
def _files() -> dict[str, Path]:
    plotly = importlib.util.find_spec("plotly")
    assert plotly and plotly.origin
    own = (Path(__file__).parent / "static").iterdir()
    return {path.name: path for path in (*own, Path(plotly.origin).parent / "package_data" / _PLOTLY)}


def asset_url(name: str) -> str:
    """It changes when the file does, so a browser may keep the file for good."""
    return f"/static/{name}?v={int(_files()[name].stat().st_mtime)}"


@functools.cache
def plotly_style_ids() -> list[str]:
    """Plotly adds an inline style sheet for maps, which our policy refuses, unless its id is taken."""
    with _files()[_PLOTLY].open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as script:
        return [found.decode() for found in _MAP_STYLE.findall(script)]


@router.get("/static/{name}")
def asset(name: str) -> FileResponse:
    if name not in _files():
        raise HTTPException(404, "there is no such file")
    return FileResponse(_files()[name], headers={"Cache-Control": "max-age=31536000, immutable"})
