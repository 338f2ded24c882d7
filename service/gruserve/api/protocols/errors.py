"""Errors as the clients of Triton and TF Serving expect them."""

import json
from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Scope

from gruserve.api.problems import Problem

PREFIXES = ("/v1/", "/v2/")


def is_foreign(scope: Scope) -> bool:
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    return f"{path}/".startswith(PREFIXES)


def foreign_response(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    """Their clients read `error`, and know bad input as 400. Our own `code` and details stay beside it."""
    document = json.loads(problem.body)
    details = {name: value for name, value in document.items() if name not in ("type", "title", "status", "detail")}
    body = json.dumps({"error": document["detail"]} | details)
    status = 400 if problem.status == 422 else problem.status
    return Response(body, status, {**problem.headers, **(headers or {})}, "application/json")
