"""The page at `/`. It needs no key itself, loads nothing from elsewhere, and calls the public routes."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException

from gruserve.api.page import tables

# Named here, since on Windows the registry decides what `mimetypes` says, and a wrong type stops a script.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_STATIC = {
    file.name: file for file in (files(__name__) / "static").iterdir() if PurePath(file.name).suffix in MEDIA_TYPES
}

router = APIRouter(include_in_schema=False)
router.include_router(tables.router)


@router.get("/")
def page() -> Response:
    return Response((files(__name__) / "index.html").read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES[".html"])


@router.get("/static/{name}")
def static(name: str) -> Response:
    if name not in _STATIC:
        raise HTTPException(404)
    return Response(_STATIC[name].read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES[PurePath(name).suffix])
