"""Errors as RFC 9457 problem details. This is the one place that maps them to statuses."""

import json
import logging
import traceback
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import Scope

from gruserve.errors import GruserveError

MEDIA_TYPE = "application/problem+json"
STATUSES = {
    "unauthorized": 401,
    "forbidden_origin": 403,
    "unknown_model": 404,
    "unknown_session": 404,
    "step_conflict": 409,
    "session_exists": 409,
    "version_mismatch": 409,
    "session_expired": 410,
    "too_large": 413,
    "bad_input": 422,
    "not_streamable": 422,
    "non_finite_result": 422,
    "too_many_sessions": 429,
    "overloaded": 503,
    "store_unavailable": 503,
}
HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
COMPAT_PREFIXES = ("/v1/", "/v2/")

log = logging.getLogger("gruserve.api")


class Problem(NamedTuple):
    status: int
    body: bytes


def problem(status: int, code: str, detail: str, **details: Any) -> Problem:
    document = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    # Unlike orjson, this can quote any string that a caller sent, even half of a surrogate pair.
    return Problem(status, json.dumps(document | {"code": code} | details, default=str).encode())


def problem_of(error: Exception) -> Problem:
    if isinstance(error, GruserveError) and error.code in STATUSES:
        return problem(STATUSES[error.code], error.code, str(error), **error.details)
    # A foreign exception's message may quote an input, so only its kind and its place are logged.
    summary = str(error) if isinstance(error, GruserveError) else type(error).__name__
    log.error("a request failed: %s", summary, extra={"traceback": "".join(traceback.format_tb(error.__traceback__))})
    return problem(500, "internal", "the server failed to answer; its log has the cause")


def response_to(scope: Scope, problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    """Clients of Triton and TF Serving read `error`, and know bad input as 400. Our own `code` and details stay."""
    headers = {**HEADERS.get(problem.status, {}), **(headers or {})}
    if not (scope["path"].removeprefix(scope.get("root_path", "")) + "/").startswith(COMPAT_PREFIXES):
        return Response(problem.body, problem.status, headers, MEDIA_TYPE)
    document = json.loads(problem.body)
    details = {name: value for name, value in document.items() if name not in ("type", "title", "status", "detail")}
    body = json.dumps({"error": document["detail"]} | details)
    return Response(body, 400 if problem.status == 422 else problem.status, headers, "application/json")
