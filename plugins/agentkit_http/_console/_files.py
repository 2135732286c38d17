"""The console's page, script and styles. They hold no data, so they need no credentials."""

import gzip
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from importlib.resources import files

from fastapi import APIRouter, Request, Response

from agentkit_http._errors import not_found

router = APIRouter(prefix="/console")

_MEDIA_TYPES = {
    "index.html": "text/html",
    "console.js": "text/javascript",
    "console.css": "text/css",
    "icon.svg": "image/svg+xml",
    "licences.txt": "text/plain",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to parse any text as HTML
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
    "Vary": "Accept-Encoding",
}


@dataclass(frozen=True, slots=True)
class _File:
    content: bytes
    compressed: bytes
    etag: str


@router.get("")
async def get_page(request: Request) -> Response:
    return _respond(request, "index.html")


@router.get("/static/{name}")
async def get_file(request: Request, name: str) -> Response:
    if name not in _MEDIA_TYPES:
        raise not_found("file", name)
    return _respond(request, name)


def _respond(request: Request, name: str) -> Response:
    file = _read(name)
    headers = _HEADERS | {"ETag": file.etag}
    if file.etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    if "gzip" not in request.headers.get("accept-encoding", ""):
        return Response(file.content, headers=headers, media_type=_MEDIA_TYPES[name])
    headers["Content-Encoding"] = "gzip"
    return Response(file.compressed, headers=headers, media_type=_MEDIA_TYPES[name])


@cache
def _read(name: str) -> _File:
    content = files(__package__).joinpath("static", name).read_bytes()
    return _File(content, gzip.compress(content), f'W/"{sha256(content).hexdigest()[:20]}"')
