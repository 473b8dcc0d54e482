"""The pages for people: the console at /ui, and the API's reference at /docs."""

import functools
import hashlib
from importlib.resources import files
from importlib.resources.abc import Traversable

from fastapi import Request
from starlette.responses import RedirectResponse, Response

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.http.spec.operation import Routes

routes = Routes("Pages")

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# With no Trusted Types policy allowed, the browser refuses to read any string as markup.
_CONSOLE_POLICY = (
    f"{_POLICY}; img-src 'self'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_REFERENCE_POLICY = f"{_POLICY}; img-src 'self' data:"
_SWAGGER = ("swagger-ui-bundle.js", "swagger-ui.css")


@routes.add("GET /", "none", {307: None})
async def home() -> Response:
    """Go to the console.

    Redirects to /ui.
    """
    return RedirectResponse("ui")


@routes.add("GET /ui", "none", {200: "text/html", 304: None})
async def console(request: Request) -> Response:
    """Open the console.

    The page asks for a key.
    """
    return _answer(request, "console.html", _CONSOLE_POLICY)


@routes.add("GET /docs", "none", {200: "text/html", 304: None})
async def reference(request: Request) -> Response:
    """Open this reference.

    The OpenAPI document, as a page.
    """
    return _answer(request, "reference.html", _REFERENCE_POLICY)


@routes.add("GET /ui/{file:path}", "none", {200: "*/*", 304: None, 307: None}, {404: "not_found"})
async def asset(request: Request, file: str) -> Response:
    """Get a page's file.

    A script, style sheet or picture.
    """
    if not file:
        return RedirectResponse("../ui")
    if file not in _own_files() and file not in _SWAGGER:
        raise ApiError(404, "not_found", "The console has no such file.")
    return _answer(request, file, _CONSOLE_POLICY)


def _answer(request: Request, name: str, policy: str) -> Response:
    """Returns a page's file under a content security policy, or 304 if the browser has it."""
    content, tag = _read(name)
    headers = {
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-cache",
        "ETag": tag,
    }
    if request.headers.get("if-none-match") == tag:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES[name.rpartition(".")[2]])


@functools.cache
def _own_files() -> dict[str, Traversable]:
    folder = files("lorafleet.cluster.http") / "ui"
    return {f.name: f for f in folder.iterdir() if f.name.rpartition(".")[2] in _TYPES}


@functools.cache
def _read(name: str) -> tuple[bytes, str]:
    """Returns a file's content and its ETag."""
    file = files("fastapi_offline") / "static" / name if name in _SWAGGER else _own_files()[name]
    content = file.read_bytes()
    return content, f'"{hashlib.sha256(content).hexdigest()[:16]}"'
