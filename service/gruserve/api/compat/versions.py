"""Versions in a path. Other servers count them, so the current one answers to the number 1."""

from starlette.requests import Request

from gruserve.api.context import context_of
from gruserve.engine.model import Model
from gruserve.errors import UnknownModel, VersionMismatch

CURRENT = "1"


def wanted_version(request: Request) -> str | None:
    """None for the current one."""
    version: str = request.path_params.get("version", CURRENT)
    return None if version == CURRENT else version


async def named_model(request: Request) -> Model:
    versions = context_of(request).service.versions
    try:
        return await versions.choose(request.path_params["name"], wanted_version(request))
    except VersionMismatch as error:
        raise UnknownModel(f"{error}; the current version also answers to {CURRENT}") from None
