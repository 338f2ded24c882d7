"""The OpenAPI document and /docs, which loads nothing from the network."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import msgspec
import orjson
from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.openapi.utils import get_openapi
from fastapi.staticfiles import StaticFiles

from gruserve.api import problems, schemas
from gruserve.api.context import Context
from gruserve.api.http.examples import SESSION_ID, examples_of
from gruserve.api.replies import JSON, dumps
from gruserve.engine.model import Model

REFERENCE = "#/components/schemas/{name}"
SCHEMAS = (
    schemas.PredictRequest, schemas.CreateRequest, schemas.StepRequest, schemas.ForkRequest, schemas.State,
    schemas.PredictReply, schemas.SessionReply, schemas.StepReply, schemas.ModelReply, schemas.ProblemReply,
)  # fmt: skip


def documented(tag: str, request: Any, reply: Any, status: int = 200) -> dict[str, Any]:
    """The arguments that describe a route which reads and writes its own JSON."""
    responses = {
        status: {"description": "Done"} | ({"content": _content(JSON, reply)} if reply else {}),
        "4XX": {
            "description": "Refused, and not applied",
            "content": _content(problems.MEDIA_TYPE, schemas.ProblemReply),
        },
        "5XX": {"description": "Failed", "content": _content(problems.MEDIA_TYPE, schemas.ProblemReply)},
    }
    extra = {"requestBody": {"content": _content(JSON, request)}} if request else None
    return {"tags": [tag], "status_code": status, "responses": responses, "openapi_extra": extra}


def add_docs(app: FastAPI, context: Context) -> None:
    def openapi(request: Request) -> Response:
        return Response(dumps(_document(app, context, context.catalog.models(), request)), media_type=JSON)

    def docs(request: Request) -> Response:
        # The page needs no key, so behind keys it carries a document that names no model.
        locked = bool(context.settings.api_keys)
        inline = {"spec": orjson.loads(dumps(_document(app, context, [], request)))} if locked else {}
        return get_swagger_ui_html(
            openapi_url="" if locked else "openapi.json",
            title=app.title,
            swagger_js_url="docs/swagger-ui-bundle.js",
            swagger_css_url="docs/swagger-ui.css",
            swagger_favicon_url="docs/favicon-32x32.png",
            swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True} | inline,
        )

    app.add_api_route("/openapi.json", openapi, include_in_schema=False)
    app.add_api_route("/docs", docs, include_in_schema=False)
    app.mount("/docs", StaticFiles(directory=str(files("fastapi_swagger.resources"))))


def _content(media_type: str, kind: Any) -> dict[str, Any]:
    [schema], _ = msgspec.json.schema_components([kind], ref_template=REFERENCE)
    return {media_type: {"schema": schema}}


def _document(app: FastAPI, context: Context, models: Sequence[Model], request: Request) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(msgspec.json.schema_components(SCHEMAS, ref_template=REFERENCE)[1])
    if root := request.scope.get("root_path"):
        document["servers"] = [{"url": root}]
    if context.settings.api_keys:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    examples = {model.name: examples_of(model) for model in models}
    parameters = {"id": SESSION_ID} | ({"name": models[0].name} if models else {})
    for operation in (operation for methods in document["paths"].values() for operation in methods.values()):
        for parameter in operation.get("parameters", ()):
            if parameter["name"] in parameters:
                parameter["example"] = parameters[parameter["name"]]
        if content := operation.get("requestBody", {}).get("content", {}).get(JSON):
            schema = content["schema"].get("$ref", "").rpartition("/")[2]
            if found := {name: {"value": own[schema]} for name, own in examples.items() if schema in own}:
                content["examples"] = found
    return document
