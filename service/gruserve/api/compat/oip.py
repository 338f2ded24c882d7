"""The Open Inference Protocol over HTTP, as KServe and Triton speak it."""

from typing import Any

from fastapi import APIRouter, Request, Response

from gruserve.api import replies
from gruserve.api.bodies import SMALL_BODY_BYTES
from gruserve.api.compat import oip_answers, oip_wire
from gruserve.api.compat.oip_answers import aside_if
from gruserve.api.compat.versions import Call
from gruserve.api.context import context_of
from gruserve.api.http.routes import respond, respond_json
from gruserve.api.replies import JSON
from gruserve.errors import BadInput

HEADER_LENGTH = "inference-header-content-length"

router = APIRouter(prefix="/v2", include_in_schema=False)


@router.post("/models/{name}/infer")
@router.post("/models/{name}/versions/{version}/infer")
async def infer(request: Request) -> Response:
    context = context_of(request)
    async with context.bodies.read(request) as chunks:
        large = sum(map(len, chunks)) > SMALL_BODY_BYTES
        header, binary = await aside_if(large, _split, chunks, request.headers.get(HEADER_LENGTH))
        async with context.bodies.parse(header) as document:
            asked = await document.apply(oip_wire.read_request)
        arrays = await aside_if(large, oip_wire.read_tensors, asked, binary)
        return await oip_answers.infer(Call.of(request), asked, arrays, large, _write)


async def _write(reply: dict[str, Any], blobs: list[bytes]) -> Response:
    pieces = await replies.encode(reply)
    response = respond(pieces + blobs, media_type="application/octet-stream" if blobs else JSON)
    if blobs:
        response.headers[HEADER_LENGTH] = str(sum(map(len, pieces)))
    return response


@router.get("")
async def server_metadata() -> Response:
    return await respond_json(oip_answers.server_metadata())


@router.get("/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
async def ready() -> dict[str, bool]:
    return {"ready": True}


@router.get("/models/{name}/ready")
@router.get("/models/{name}/versions/{version}/ready")
async def model_ready(request: Request) -> Response:
    return await respond_json({"name": (await Call.of(request).model()).name, "ready": True})


@router.get("/models/{name}")
@router.get("/models/{name}/versions/{version}")
async def model_metadata(request: Request) -> Response:
    return await respond_json(await oip_answers.model_metadata(Call.of(request)))


@router.get("/models/{name}/config")
@router.get("/models/{name}/versions/{version}/config")
async def model_config(request: Request) -> Response:
    return await respond_json(await oip_answers.model_config(Call.of(request)))


@router.post("/repository/index")
async def repository_index(request: Request) -> Response:
    context = context_of(request)
    async with context.bodies.document(request) as document:
        return await respond_json(oip_answers.repository_index(context, await document.apply(wants_only_ready)))


def wants_only_ready(document: Any) -> bool:
    return isinstance(document, dict) and document.get("ready") is True


def _split(chunks: list[bytes], stated: str | None) -> tuple[list[bytes], memoryview]:
    if stated is None:
        return chunks, memoryview(b"")
    body = b"".join(chunks)
    if not (stated.isdecimal() and len(stated) < 20 and 0 < int(stated) <= len(body)):
        problem = f"Inference-Header-Content-Length is {stated!r:.40}"
        raise BadInput(f"{problem}; it must be the length of the JSON at the start of the body's {len(body)} bytes")
    return [body[: int(stated)]], memoryview(body)[int(stated) :]
