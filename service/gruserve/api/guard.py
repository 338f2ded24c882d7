"""Who may call: API keys, and the origins of web pages."""

import hashlib
import ipaddress
import time
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gruserve import fatal
from gruserve.api.context import Context
from gruserve.api.problems import problem_of, response_to
from gruserve.errors import ForbiddenOrigin, GruserveError, Overloaded, Unauthorized
from gruserve.settings import Settings

OWNER = "gruserve.owner"
# Our own server puts here what tells whether a caller has left.
IS_GONE = "gruserve.is_gone"
NOBODY = "-/"
KEY_SUBPROTOCOL = "bearer."
OPEN_PATHS = ("/", "/docs", "/favicon.ico")
HEALTH_PREFIXES = ("/health/", "/v2/health/")
OPEN_PREFIXES = (*HEALTH_PREFIXES, "/static/", "/docs/")


class Guard:
    def __init__(self, settings: Settings) -> None:
        # Looking up a digest tells nothing of a key by its timing.
        history = [[_digest(key.encode()) for key in each.get_secret_value().split()] for each in settings.key_history]
        firsts = {digest: line[0] for line in history for digest in line}
        digests = [_digest(key.get_secret_value().encode()) for key in settings.api_keys]
        self._owners = {digest: f"{firsts.get(digest, digest)[:16]}/" for digest in digests}
        self._origins = settings.allowed_origins
        self._on_loopback = settings.host == "localhost" or settings.host.startswith("127.") or settings.host == "::1"

    def admit(self, headers: Mapping[str, str], subprotocols: Sequence[str] = ()) -> str:
        """The owner of the caller's sessions. The names of headers are in lower case."""
        self._check_page(headers)
        if not self._owners:
            return NOBODY
        scheme, _, key = headers.get("authorization", "").partition(" ")
        offered = [key.strip()] if scheme.lower() == "bearer" else []
        offered += [form for name in subprotocols for form in (name, name.removeprefix(KEY_SUBPROTOCOL))]
        for key in offered:
            if (owner := self._owners.get(_digest(key.encode("latin-1", "replace")))) is not None:
                return owner
        raise Unauthorized("this server needs a valid API key; send it as Authorization: Bearer KEY")

    def _check_page(self, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if origin is None:
            # A page's GET of its own host names no origin. Over plain HTTP it comes without fetch metadata too.
            from_page = headers.get("user-agent", "").startswith("Mozilla/") and "sec-fetch-site" not in headers
            if not (from_page and self._on_loopback):
                return
            origin = f"http://{host}"
        origin = origin.lower()
        if origin in self._origins or "*" in self._origins or origin == f"https://{host}":
            return
        # A hostile site can point its own name at this server (DNS rebinding), but gets no certificate or key by it.
        if origin == f"http://{host}" and (self._owners or not _could_be_rebound(host)):
            return
        raise ForbiddenOrigin(f"pages of {origin!r:.200} may not call this server; add it to --allowed-origins")


class GuardMiddleware:
    """Admits, counts and times every request, and turns its errors into problem details."""

    def __init__(self, app: ASGIApp, context: Context, guard: Guard) -> None:
        self._app = app
        self._context = context
        self._guard = guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        # An app that is mounted in another gets no lifespan.
        self._context.start()
        if scope["type"] == "http":
            await self._serve_http(scope, receive, send)
            return
        try:
            self._admit(scope)
        except GruserveError as error:
            if "websocket.http.response" in scope.get("extensions", {}):
                await response_to(scope, problem_of(error))(scope, receive, send)
            else:
                await send({"type": "websocket.close"})
        else:
            await self._app(scope, receive, send)

    async def _serve_http(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_s = time.perf_counter()
        outer_route = scope.get("route")
        status = 0

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._admit(scope)
            await self._app(scope, receive, note_status)
        except Exception as error:
            if status:
                raise
            await response_to(scope, problem_of(error))(scope, receive, note_status)
        finally:
            route = scope.get("route")
            name = "other" if route is outer_route else getattr(route, "path", "other")
            self._context.metrics.meter(name).count(status or 500, time.perf_counter() - start_s)

    def _admit(self, scope: Scope) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        if path.startswith(HEALTH_PREFIXES):
            require_health()
        if scope["type"] == "http" and (path in OPEN_PATHS or path.startswith(OPEN_PREFIXES)):
            return
        scope[OWNER] = self._guard.admit(by_name(scope["headers"]), scope.get("subprotocols", ()))


def require_health() -> None:
    if fatal.happened.is_set():
        raise Overloaded("this server has a fault that only a restart cures; its log has the cause")


def by_name(headers: Sequence[tuple[bytes, bytes]]) -> dict[str, str]:
    return {name.decode("latin-1").lower(): value.decode("latin-1").strip() for name, value in headers}


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _could_be_rebound(host: str) -> bool:
    """Whether a stranger's DNS could answer for this name."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." in name and not name.endswith(".localhost")
    return False
