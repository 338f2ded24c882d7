"""The OpenAPI document and /docs, which loads nothing from the network."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import msgspec
import orjson
from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.openapi.utils import get_openapi
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

from gruserve.api import problems, schemas
from gruserve.api.context import Context
from gruserve.api.http.examples import examples_of, session_id_of
from gruserve.api.replies import JSON, dumps
from gruserve.engine.model import Model

REFERENCE = "#/components/schemas/{name}"
# Once a key has been entered, the document with the models' examples can be had.
LOAD_EXAMPLES = b"""<script>
let triedKey;
ui.getStore().subscribe(async () => {
  const key = ui.authSelectors.authorized().getIn(["key", "value"]);
  if (!key || key === triedKey) return;
  triedKey = key;
  const reply = await fetch("openapi.json", {headers: {authorization: "Bearer " + key}});
  if (reply.ok) ui.specActions.updateSpec(await reply.text());
});
</script>"""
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
        page = get_swagger_ui_html(
            openapi_url="" if locked else "openapi.json",
            title=app.title,
            swagger_js_url="docs/swagger-ui-bundle.js",
            swagger_css_url="docs/swagger-ui.css",
            swagger_favicon_url="docs/favicon-32x32.png",
            swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True} | inline,
        )
        return HTMLResponse(bytes(page.body).replace(b"</body>", LOAD_EXAMPLES + b"</body>")) if locked else page

    app.add_api_route("/openapi.json", openapi, include_in_schema=False)
    app.add_api_route("/docs", docs, include_in_schema=False)
    app.mount("/docs", StaticFiles(directory=str(files("fastapi_swagger.resources"))))


def _content(media_type: str, kind: Any) -> dict[str, Any]:
    [schema], _ = msgspec.json.schema_components([kind], ref_template=REFERENCE)
    return {media_type: {"schema": schema}}


def _document(app: FastAPI, context: Context, models: Sequence[Model], request: Request) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    if context.settings.api_keys and not models:
        document["info"]["description"] = "Press **Authorize** and enter a key, to get examples for the models served."
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(msgspec.json.schema_components(SCHEMAS, ref_template=REFERENCE)[1])
    if root := request.scope.get("root_path"):
        document["servers"] = [{"url": root}]
    if context.settings.api_keys:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    examples = {model.name: examples_of(model, context.service.versions.codec(model)) for model in models}
    # Each route shows its first example, and those must be of one model.
    models = sorted(models, key=lambda model: (-len(examples[model.name]), not model.manifest.processing.default))
    examples = {model.name: examples[model.name] for model in models}
    ids = {model.name: session_id_of(model) for model in models if "StepRequest" in examples[model.name]}
    parameters = {"id": ids, "name": {name: name for name in examples}}
    for operation in (operation for methods in document["paths"].values() for operation in methods.values()):
        for parameter in operation.get("parameters", ()):
            if values := parameters.get(parameter["name"]):
                parameter["examples"] = {name: {"value": value} for name, value in values.items()}
        if content := operation.get("requestBody", {}).get("content", {}).get(JSON):
            schema = content["schema"].get("$ref", "").rpartition("/")[2]
            if found := {name: {"value": own[schema]} for name, own in examples.items() if schema in own}:
                content["examples"] = found
    return document
