"""One request and its retries, over HTTP or a WebSocket. Each client has its own way of waiting for the network."""

import os
import random
import time
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from typing import Any

import httpx
import orjson
from websockets.exceptions import InvalidStatus, WebSocketException

from gruserve.errors import GruserveError, Refusal, Unreachable

DEFAULT_URL = "http://127.0.0.1:8000"
KEY_VARIABLE = "GRUSERVE_API_KEY"
FIRST_PAUSE_S = 0.02
LONGEST_PAUSE_S = 2.0
_WORTH_RETRYING = (429, 502, 503, 504)
_BY_CODE = {kind.code: kind for kind in GruserveError.__subclasses__()}


class Socket(AsyncExitStack):
    """A session's WebSocket, which connects when it is used."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self.url = url
        self.connection: Any = None


@dataclass(frozen=True)
class Request:
    """With a `socket`, the body goes over that in place of HTTP."""

    method: str
    path: str
    body: bytes = b""
    socket: Socket | None = None


class Link(ABC):
    def __init__(self, url: str, api_key: str | None, timeout_s: float, retry_for_s: float) -> None:
        if not url.startswith(("http://", "https://")):
            raise Refusal(f"{url!r} is not a server's address; write it like {DEFAULT_URL}")
        key = (os.environ.get(KEY_VARIABLE, "") if api_key is None else api_key).strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._url, self._timeout_s, self._retry_for_s = url.rstrip("/"), timeout_s, retry_for_s
        self._socket_options: dict[str, Any] = {
            "additional_headers": headers,
            "open_timeout": timeout_s,
            "close_timeout": 1,
            "compression": None,
            "max_size": None,
        }
        self._used: set[Socket] = set()
        self._open(headers | {"Content-Type": "application/json"})

    @abstractmethod
    def _open(self, headers: dict[str, str]) -> None: ...

    @abstractmethod
    async def _over_http(self, request: Request) -> httpx.Response: ...

    @abstractmethod
    async def _over_socket(self, socket: Socket, body: bytes) -> bytes | str: ...

    @abstractmethod
    async def _pause(self, seconds: float) -> None: ...

    @abstractmethod
    def lock(self) -> AbstractAsyncContextManager[None]: ...

    def socket(self, path: str) -> Socket:
        return Socket("ws" + self._url.removeprefix("http") + path)

    async def disconnect(self, socket: Socket) -> None:
        socket.connection = None
        self._used.discard(socket)
        await socket.aclose()

    async def close(self) -> None:
        for socket in list(self._used):
            await self.disconnect(socket)

    async def request(self, request: Request) -> Any:
        """The reply's document. An error's `details` say whether an `earlier_try_may_have_applied`."""
        deadline, pause_s, unsure = None, FIRST_PAUSE_S, False
        while True:
            answer = await self._try(request)
            if isinstance(answer, Exception):
                error: GruserveError = Unreachable(f"no answer from {self._url} ({answer!r}); is the server running?")
                error.__cause__, retry_after = answer, ""
            else:
                status, document, retry_after = answer
                if status < 300:
                    return document
                error = _error(self._url, status, document)
                if unsure:
                    error.details["earlier_try_may_have_applied"] = True
                if status not in _WORTH_RETRYING:
                    raise error
            # Counted from the first failure, so that a reply which times out is still asked for again.
            deadline = time.monotonic() + self._retry_for_s if deadline is None else deadline
            if (left_s := deadline - time.monotonic()) <= 0:
                raise error
            asked_s = float(retry_after) if retry_after.isdecimal() else 0.0
            await self._pause(min(left_s, asked_s + pause_s * random.uniform(0.5, 1)))
            pause_s, unsure = min(2 * pause_s, LONGEST_PAUSE_S), True

    async def _try(self, request: Request) -> tuple[int, Any, str] | Exception:
        """The status, the document and Retry-After, or why no answer came to what may have been applied."""
        if request.socket is not None:
            self._used.add(request.socket)
            try:
                return *_read(None, await self._over_socket(request.socket, request.body)), ""
            except InvalidStatus:
                pass  # A refused handshake may not say why. The same step over HTTP does, or gets through.
            except BaseException as error:
                # Its reply may still come, and must not be taken for that of the next step.
                await self.disconnect(request.socket)
                if isinstance(error, OSError | WebSocketException):
                    return error
                raise
        try:
            reply = await self._over_http(request)
        except httpx.TransportError as error:
            return error
        return *_read(reply.status_code, reply.content), reply.headers.get("Retry-After", "")


def _read(status: int | None, body: bytes | str) -> tuple[int, Any]:
    """`status` is None for a WebSocket message."""
    if status == 204:
        return status, None
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError:
        return (status if status and status >= 300 else 500), None
    if status is None:
        return (document.get("status", 500) if "code" in document else 200), document
    return status, document


def _error(url: str, status: int, document: Any) -> GruserveError:
    if not isinstance(document, dict) or "code" not in document:
        kind = Unreachable if status in _WORTH_RETRYING else GruserveError
        return kind(f"{url} gave status {status} and no reply of gruserve's; check the address", status=status)
    error = _BY_CODE.get(document["code"], GruserveError)(str(document.get("detail", document["code"])))
    error.details.update(document)
    return error
