"""One request and its retries, with no I/O.

An operation is a generator. It yields what must be done, and the blocking or asynchronous client does it.
"""

import os
import random
import time
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import orjson

from gruserve.errors import GruserveError, Refusal, Unreachable

DEFAULT_URL = "http://127.0.0.1:8000"
KEY_VARIABLE = "GRUSERVE_API_KEY"
FIRST_PAUSE_S = 0.02
LONGEST_PAUSE_S = 2.0
_WORTH_RETRYING = (429, 502, 503, 504)
_BY_CODE = {kind.code: kind for kind in GruserveError.__subclasses__()}


@dataclass(frozen=True)
class Request:
    """With a `socket` path, the body goes over that WebSocket in place of HTTP."""

    method: str
    path: str
    body: bytes = b""
    socket: str | None = None


@dataclass(frozen=True)
class Pause:
    seconds: float


@dataclass(frozen=True)
class Answer:
    """`status` is None for a WebSocket message."""

    status: int | None
    body: bytes | str
    retry_after: str = ""


@dataclass(frozen=True)
class Silence:
    """No answer came, so the request may or may not have been applied."""

    cause: Exception


T = TypeVar("T")
Outcome: TypeAlias = Answer | Silence | None
Operation: TypeAlias = Generator[Request | Pause, Outcome, T]


class Endpoint:
    def __init__(self, url: str, api_key: str | None, timeout_s: float, retry_for_s: float) -> None:
        if not url.startswith(("http://", "https://")):
            raise Refusal(f"{url!r} is not a server's address; write it like {DEFAULT_URL}")
        key = (os.environ.get(KEY_VARIABLE, "") if api_key is None else api_key).strip()
        self.url = url.rstrip("/")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.timeout_s = timeout_s
        self.retry_for_s = retry_for_s
        self.socket_options: dict[str, Any] = {
            "additional_headers": self.headers,
            "open_timeout": timeout_s,
            "close_timeout": 1,
            "compression": None,
            "max_size": None,
        }

    def socket_url(self, path: str) -> str:
        return "ws" + self.url.removeprefix("http") + path

    def request(self, request: Request) -> Operation[Any]:
        """The reply's document. An error's `details` say whether an `earlier_try_may_have_applied`."""
        deadline, pause_s, unsure = None, FIRST_PAUSE_S, False
        while True:
            outcome = yield request
            if isinstance(outcome, Answer):
                status, document = _read(outcome)
                if status < 300:
                    return document
                error = _error(self.url, status, document)
                if unsure:
                    error.details["earlier_try_may_have_applied"] = True
                if status not in _WORTH_RETRYING:
                    raise error
                asked_s = float(outcome.retry_after) if outcome.retry_after.isdecimal() else 0.0
            else:
                assert outcome is not None
                error = Unreachable(f"no answer from {self.url} ({outcome.cause!r}); is the server running?")
                error.__cause__, asked_s = outcome.cause, 0.0
            # Counted from the first failure, so that a reply which times out is still asked for again.
            deadline = time.monotonic() + self.retry_for_s if deadline is None else deadline
            if (left_s := deadline - time.monotonic()) <= 0:
                raise error
            yield Pause(min(left_s, asked_s + pause_s * random.uniform(0.5, 1)))
            pause_s, unsure = min(2 * pause_s, LONGEST_PAUSE_S), True


def _read(answer: Answer) -> tuple[int, Any]:
    if answer.status == 204:
        return answer.status, None
    try:
        document = orjson.loads(answer.body)
    except orjson.JSONDecodeError:
        return (answer.status if answer.status and answer.status >= 300 else 500), None
    if answer.status is None:
        return (document.get("status", 500) if "code" in document else 200), document
    return answer.status, document


def _error(url: str, status: int, document: Any) -> GruserveError:
    if not isinstance(document, dict) or "code" not in document:
        kind = Unreachable if status in _WORTH_RETRYING else GruserveError
        return kind(f"{url} gave status {status} and no reply of gruserve's; check the address", status=status)
    error = _BY_CODE.get(document["code"], GruserveError)(str(document.get("detail", document["code"])))
    error.details.update(document)
    return error
