"""The HTTP routes. They read their own bodies, since a tensor's checks depend on the model."""

from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import HTTPConnection

from gruserve.api import binary, replies, requests, schemas
from gruserve.api.guard import OWNER
from gruserve.api.http import answers
from gruserve.api.http.descriptions import describe_model, describe_models
from gruserve.api.http.openapi import documented
from gruserve.api.replies import JSON
from gruserve.api.service import Service

JOINED_BYTES = 2**20

router = APIRouter()


def service_of(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


def respond(pieces: list[bytes], status: int = 200, media_type: str = JSON) -> Response:
    size = sum(map(len, pieces))
    if size <= JOINED_BYTES:
        return Response(b"".join(pieces), status, media_type=media_type)

    async def stream() -> AsyncIterator[bytes]:
        for piece in pieces:
            yield piece

    return StreamingResponse(stream(), status, {"content-length": str(size)}, media_type)


async def respond_json(value: Any, status: int = 200) -> Response:
    return respond(await replies.encode(value), status)


@router.post("/predict", **documented("Predict", schemas.PredictRequest, schemas.PredictReply))
async def predict(request: Request) -> Response:
    """Runs whole sequences, whose rows may differ in length. Also takes `application/octet-stream`."""
    service = service_of(request)
    async with service.bodies.read(request) as chunks:
        if answers.is_binary(request.headers.get("content-type", "")):
            return respond(await answers.predict_binary(service, chunks), media_type=binary.MEDIA_TYPE)
        return respond(await answers.predict_json(service, chunks))


@router.post("/sessions", **documented("Sessions", schemas.CreateRequest, schemas.SessionReply, status=201))
async def create_session(request: Request) -> Response:
    """Starts a stream, from zeros or from a given state."""
    service = service_of(request)
    async with service.bodies.document(request) as document:
        return await respond_json(await service.create(request.scope[OWNER], document), 201)


@router.post("/sessions/{id}/steps", **documented("Sessions", schemas.StepRequest, schemas.StepReply))
async def step(id: str, request: Request) -> Response:
    """Applies one or more frames, without a batch axis. Steps also go over the WebSocket `/sessions/{id}/stream`."""
    service = service_of(request)
    async with service.bodies.read(request) as chunks:
        applied = await answers.step_json(service, request.scope[OWNER], id, chunks, pipelined=False)
        return respond(await replies.step_reply(applied))


@router.get("/sessions/{id}", **documented("Sessions", None, schemas.SessionReply))
async def describe_session(id: str, request: Request) -> Response:
    """Does not renew the session's idle time."""
    return await respond_json(await service_of(request).describe(request.scope[OWNER], id))


@router.post("/sessions/{id}/reset", **documented("Sessions", None, schemas.SessionReply))
async def reset_session(id: str, request: Request) -> Response:
    """Puts the state back to zeros. The step count runs on, and the inputs given at creation stay."""
    service = service_of(request)
    async with service.bodies.document(request) as document:
        await document.apply(requests.read_head, schemas.Request)
    return await respond_json(await service.reset(request.scope[OWNER], id))


@router.post("/sessions/{id}/fork", **documented("Sessions", schemas.ForkRequest, schemas.SessionReply, status=201))
async def fork_session(id: str, request: Request) -> Response:
    """Makes a copy that goes its own way."""
    service = service_of(request)
    async with service.bodies.document(request) as document:
        return await respond_json(await service.fork(request.scope[OWNER], id, document), 201)


@router.get("/sessions/{id}/state", **documented("Sessions", None, schemas.State))
async def get_state(id: str, request: Request) -> Response:
    return await respond_json(await service_of(request).get_state(request.scope[OWNER], id))


@router.put("/sessions/{id}/state", **documented("Sessions", schemas.State, schemas.State))
async def put_state(id: str, request: Request) -> Response:
    """Takes what GET gave, from any session of the same version."""
    service = service_of(request)
    async with service.bodies.document(request) as document:
        return await respond_json(await service.put_state(request.scope[OWNER], id, document))


@router.delete("/sessions/{id}", **documented("Sessions", None, None, status=204))
async def delete_session(id: str, request: Request) -> Response:
    await service_of(request).sessions.delete(request.scope[OWNER] + id)
    return Response(status_code=204)


@router.get("/models", **documented("Models", None, list[schemas.ModelReply]))
async def list_models(request: Request) -> Response:
    return await respond_json(describe_models(service_of(request)))


@router.get("/models/{name}", **documented("Models", None, schemas.ModelReply))
async def get_model(name: str, request: Request) -> Response:
    service = service_of(request)
    return await respond_json(describe_model(service, service.catalog.current(name)))


@router.head("/health/live", include_in_schema=False)
@router.get("/health/live", tags=["Operations"])
async def live() -> dict[str, str]:
    return {"status": "live"}


@router.head("/health/ready", include_in_schema=False)
@router.get("/health/ready", tags=["Operations"])
async def ready() -> dict[str, str]:
    """The server listens only once its models are loaded. It stays ready while the store is down, for /predict."""
    return {"status": "ready"}


@router.get("/metrics", tags=["Operations"], response_class=Response)
async def metrics(request: Request) -> Response:
    """In Prometheus's text format."""
    return Response(service_of(request).metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
