"""How a browser shows the token: once in a form, and then by a cookie that is signed with it."""

import base64
import hashlib
import hmac
import re
import time
from pathlib import Path
from urllib.parse import parse_qsl

import jinja2
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

PATH = "/sign-in"
_LIFETIME_S = 7 * 86_400
# A browser takes //host, /\host and the same with a tab between for another site.
_OWN_PAGE = re.compile(r"/(?![/\\])[!-~]*")
_FOLDER = Path(__file__).parent / "templates"
_STYLE = (_FOLDER / "sign_in.css").read_text(encoding="utf-8")
_PAGE = jinja2.Template((_FOLDER / "sign_in.html").read_text(encoding="utf-8"), autoescape=True)
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; img-src data:; form-action 'self'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
}

router = APIRouter(include_in_schema=False)


def is_signed_in(request: Request, token: str) -> bool:
    cookie = request.cookies.get(_cookie_name(request), "")
    until = cookie.partition(".")[0]
    is_ours = hmac.compare_digest(cookie.encode(), _signed(until, token).encode())
    return is_ours and int(until) > time.time()


def form(request: Request, status: int, then: str, *, refused: bool = False) -> Response:
    """It loads no other file, since those need the token too. `then` is the page that was asked for."""
    signed_in = not refused and is_signed_in(request, request.app.state.token)
    page = _PAGE.render(style=_STYLE, path=PATH, then=then, refused=refused, signed_in=signed_in)
    return HTMLResponse(page, status, _HEADERS | ({"WWW-Authenticate": "Bearer"} if status == 401 else {}))


@router.get(PATH)
def page(request: Request) -> Response:
    return form(request, 200, "/") if request.app.state.token else RedirectResponse("/", 303)


@router.post(PATH)
async def submit(request: Request) -> Response:
    token: str | None = request.app.state.token
    if token is None:
        return RedirectResponse("/", 303)
    fields = dict(parse_qsl((await request.body()).decode(errors="replace")))
    then = fields["then"] if _OWN_PAGE.fullmatch(fields.get("then", "")) else "/"
    if "sign_out" in fields:
        response = RedirectResponse(PATH, 303)
        response.delete_cookie(_cookie_name(request))
        return response
    if not hmac.compare_digest(fields.get("token", "").strip().encode(), token.encode()):
        return form(request, 401, then, refused=True)
    response = RedirectResponse(then, 303)
    cookie = _signed(str(int(time.time()) + _LIFETIME_S), token)
    # Behind a proxy that ends TLS, only the browser knows the scheme.
    is_secure = request.headers.get("origin", str(request.url)).startswith("https:")
    response.set_cookie(_cookie_name(request), cookie, _LIFETIME_S, secure=is_secure, httponly=True)
    return response


def _signed(text: str, token: str) -> str:
    return f"{text}.{hmac.new(token.encode(), text.encode(), 'sha256').hexdigest()}"


def _cookie_name(request: Request) -> str:
    """Cookies ignore ports, and two services on one host must not sign each other's users out."""
    return f"tiletune-{request.scope['server'][1]}"
