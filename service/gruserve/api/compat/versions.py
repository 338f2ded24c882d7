"""The model and version that a call names. Other servers count versions, so one with no number answers to 1."""

from dataclasses import dataclass

from starlette.requests import Request

from gruserve.api.context import Context, context_of
from gruserve.api.guard import OWNER
from gruserve.engine.model import Model
from gruserve.errors import UnknownModel, VersionMismatch

CURRENT = "1"


@dataclass(slots=True)
class Call:
    """version: a number or a digest, or "" for the current one."""

    context: Context
    owner: str
    name: str
    version: str

    @staticmethod
    def of(request: Request) -> "Call":
        parameters = request.path_params
        return Call(context_of(request), request.scope[OWNER], parameters["name"], parameters.get("version", ""))

    @property
    def wanted(self) -> str | None:
        is_current = not self.version or (self.version == CURRENT and not self.context.catalog.numbers(self.name))
        return None if is_current else self.version

    @property
    def versions(self) -> list[str]:
        return list(map(str, self.context.catalog.numbers(self.name))) or [CURRENT]

    def shown(self, digest: str) -> str:
        """What a reply calls the version that gave it."""
        if (wanted := self.wanted) is not None:
            return (wanted.lstrip("0") or "0") if wanted != digest else wanted
        return self.context.catalog.number_of(self.name, digest) or CURRENT

    async def model(self) -> Model:
        try:
            return await self.context.service.versions.choose(self.name, self.wanted)
        except VersionMismatch as error:
            hint = f"; the current version also answers to {CURRENT}" * (not self.context.catalog.numbers(self.name))
            raise UnknownModel(f"{error}{hint}") from None
