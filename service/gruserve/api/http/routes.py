"""The HTTP routes. They read their own bodies, since a tensor's checks depend on the model."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gruserve.api import binary, replies, requests, schemas
from gruserve.api.context import context_of
from gruserve.api.guard import IS_GONE, OWNER
from gruserve.api.http import answers
from gruserve.api.http.descriptions import describe_model, describe_models
from gruserve.api.http.openapi import documented
from gruserve.api.replies import JSON
from gruserve.arguments import UNNUMBERED, new_id
from gruserve.sessions.record import Session

JOINED_BYTES = 2**20

router = APIRouter()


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


@contextmanager
def _watching(request: Request) -> Iterator[Callable[[], bool]]:
    """Once the body has been read, the next that a server tells of a request is that its caller has left."""
    if IS_GONE in request.scope:
        yield request.scope[IS_GONE]
        return
    leaving = asyncio.ensure_future(request.receive())
    try:
        yield leaving.done
    finally:
        leaving.cancel()


async def _respond_session(id: str, session: Session, status: int = 200) -> Response:
    described = {"id": id, "model": session.model, "version": session.version, "step": session.step}
    return await respond_json(described | {"window": session.window} if session.window else described, status)


@router.post("/predict", **documented("Predict", schemas.PredictRequest, schemas.PredictReply))
async def predict(request: Request) -> Response:
    """Runs whole sequences, whose rows may differ in length. Also takes `application/octet-stream`."""
    context = context_of(request)
    async with context.bodies.read(request) as chunks:
        if answers.is_binary(request.headers.get("content-type", "")):
            return respond(await answers.predict_binary(context, chunks), media_type=binary.MEDIA_TYPE)
        with _watching(request) as is_gone:
            return respond(await answers.predict_json(context, chunks, is_gone))


@router.post("/sessions", **documented("Sessions", schemas.CreateRequest, schemas.SessionReply, status=201))
async def create_session(request: Request) -> Response:
    """Starts a stream, from zeros or from a given state."""
    context = context_of(request)
    service = context.service
    async with context.bodies.document(request) as document:
        asked = await document.apply(requests.read_head, schemas.CreateRequest)
        id = new_id(asked.id)
        model = await service.versions.choose(asked.model, asked.version)
        layout = service.versions.layout(model, asked.window)
        given, state = await document.apply(requests.read_start, layout)
    return await _respond_session(id, await service.open(request.scope[OWNER] + id, model, layout, given, state), 201)


@router.post("/sessions/{id}/steps", **documented("Sessions", schemas.StepRequest, schemas.StepReply))
async def step(id: str, request: Request) -> Response:
    """Applies one or more frames, without a batch axis. Steps also go over the WebSocket `/sessions/{id}/stream`."""
    context = context_of(request)
    async with context.bodies.read(request) as chunks:
        with _watching(request) as is_gone:
            key = request.scope[OWNER] + id
            reply = await answers.step_json(context, key, chunks, UNNUMBERED, is_gone, pipelined=False)
        return respond(await replies.step_reply(reply, context.bodies.held))


@router.get("/sessions/{id}", **documented("Sessions", None, schemas.SessionReply))
async def describe_session(id: str, request: Request) -> Response:
    """Does not renew the session's idle time."""
    return await _respond_session(id, await context_of(request).service.describe(request.scope[OWNER] + id))


@router.post("/sessions/{id}/reset", **documented("Sessions", None, schemas.SessionReply))
async def reset_session(id: str, request: Request) -> Response:
    """Puts the state back to zeros. The step count runs on, and the inputs given at creation stay."""
    context = context_of(request)
    async with context.bodies.document(request) as document:
        await document.apply(requests.read_head, schemas.Request)
    return await _respond_session(id, await context.service.reset(request.scope[OWNER] + id))


@router.post("/sessions/{id}/fork", **documented("Sessions", schemas.ForkRequest, schemas.SessionReply, status=201))
async def fork_session(id: str, request: Request) -> Response:
    """Makes a copy that goes its own way."""
    context, owner = context_of(request), request.scope[OWNER]
    async with context.bodies.document(request) as document:
        fork_id = new_id((await document.apply(requests.read_head, schemas.ForkRequest)).id)
    return await _respond_session(fork_id, await context.service.fork(owner + id, owner + fork_id), 201)


@router.get("/sessions/{id}/state", **documented("Sessions", None, schemas.State))
async def get_state(id: str, request: Request) -> Response:
    state = await context_of(request).service.state(request.scope[OWNER] + id)
    return await respond_json({"version": state.version, "state": state.tensors})


@router.put("/sessions/{id}/state", **documented("Sessions", schemas.State, schemas.State))
async def put_state(id: str, request: Request) -> Response:
    """Takes what GET gave, from any session of the same version."""
    context, key = context_of(request), request.scope[OWNER] + id
    async with context.bodies.document(request) as document:
        version = (await document.apply(requests.read_head, schemas.State)).version
        layout = await context.service.layout_for_state(key, version)
        state = await document.apply(requests.read_state, layout)
    await context.service.restore(key, layout, state)
    return await respond_json({"version": version, "state": layout.show_state(state)})


@router.delete("/sessions/{id}", **documented("Sessions", None, None, status=204))
async def delete_session(id: str, request: Request) -> Response:
    await context_of(request).service.delete(request.scope[OWNER] + id)
    return Response(status_code=204)


@router.get("/models", **documented("Models", None, list[schemas.ModelReply]))
async def list_models(request: Request) -> Response:
    return await respond_json(describe_models(context_of(request)))


@router.get("/models/{name}", **documented("Models", None, schemas.ModelReply))
async def get_model(name: str, request: Request) -> Response:
    context = context_of(request)
    return await respond_json(describe_model(context, context.catalog.current(name)))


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
    return Response(context_of(request).render_metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
