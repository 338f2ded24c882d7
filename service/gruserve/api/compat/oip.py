"""The Open Inference Protocol over HTTP, as KServe and Triton speak it."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, TypeVar

import numpy as np
from fastapi import APIRouter, Request, Response

from gruserve.api import replies
from gruserve.api.bodies import SMALL_BODY_BYTES
from gruserve.api.compat import oip_wire
from gruserve.api.compat.oip_sequences import SequenceStep
from gruserve.api.compat.oip_wire import DATATYPES, InferRequest
from gruserve.api.compat.versions import CURRENT, named_model, wanted_version
from gruserve.api.context import context_of
from gruserve.api.http.routes import respond, respond_json
from gruserve.api.replies import JSON
from gruserve.bundle import Array, Manifest
from gruserve.engine.model import Model
from gruserve.errors import BadInput

T = TypeVar("T")
HEADER_LENGTH = "inference-header-content-length"
EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration", "sequence"]
PLATFORMS = {"onnx": "onnxruntime_onnx", "savedmodel": "tensorflow_savedmodel"}
SMALL_CLASSIFICATION_BYTES = 2**12

router = APIRouter(prefix="/v2", include_in_schema=False)


@router.post("/models/{name}/infer")
@router.post("/models/{name}/versions/{version}/infer")
async def infer(request: Request) -> Response:
    context = context_of(request)
    async with context.bodies.read(request) as chunks:
        large = sum(map(len, chunks)) > SMALL_BODY_BYTES
        header, binary = await _aside_if(large, _split, chunks, request.headers.get(HEADER_LENGTH))
        async with context.bodies.parse(header) as document:
            asked = await document.apply(oip_wire.read_request)
        arrays = await _aside_if(large, oip_wire.read_tensors, asked, binary)
        if asked.parameters.sequence_id:
            return await _reply(request, asked, *await SequenceStep(request, asked, arrays).apply())
        return await _predict(request, asked, arrays, large)


@router.get("")
async def server_metadata() -> Response:
    return await respond_json({"name": "gruserve", "version": version("gruserve"), "extensions": EXTENSIONS})


@router.get("/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
async def ready() -> dict[str, bool]:
    return {"ready": True}


@router.get("/models/{name}/ready")
@router.get("/models/{name}/versions/{version}/ready")
async def model_ready(request: Request) -> Response:
    return await respond_json({"name": (await named_model(request)).name, "ready": True})


@router.get("/models/{name}")
@router.get("/models/{name}/versions/{version}")
async def model_metadata(request: Request) -> Response:
    model = await named_model(request)
    inputs, outputs = _tensors(request, model)
    head = {"name": model.name, "versions": [CURRENT], "platform": PLATFORMS[model.manifest.runtime]}
    return await respond_json(head | {"inputs": inputs, "outputs": outputs})


@router.get("/models/{name}/config")
@router.get("/models/{name}/versions/{version}/config")
async def model_config(request: Request) -> Response:
    """Triton leaves a leading batch axis out of `dims`, and says so with a `max_batch_size` above 0."""
    model, settings = await named_model(request), context_of(request).settings
    signature = model.signature
    batch_first = all(tensor.batch_axis == 0 for tensor in signature.inputs + signature.outputs)
    config: dict[str, Any] = {"name": model.name, "platform": PLATFORMS[model.manifest.runtime]}
    config["max_batch_size"] = settings.max_rows if batch_first else 0
    for role, tensors in zip(("input", "output"), _tensors(request, model), strict=True):
        config[role] = [
            {
                "name": tensor["name"],
                "data_type": "TYPE_" + tensor["datatype"].replace("BYTES", "STRING"),
                "dims": tensor["shape"][batch_first:],
            }
            for tensor in tensors
        ]
    if signature.streams or model.manifest.processing.window:
        config["sequence_batching"] = {"max_sequence_idle_microseconds": int(settings.idle_timeout * 1e6)}
    return await respond_json(config)


@router.post("/repository/index")
async def repository_index(request: Request) -> Response:
    context = context_of(request)
    async with context.bodies.document(request) as document:
        only_ready = await document.apply(wants_only_ready)
    index = {name: {"state": "UNAVAILABLE", "reason": why} for name, why in context.catalog.problems().items()}
    served = {model.name: {"version": CURRENT, "state": "READY"} for model in context.catalog.models()}
    listed = served if only_ready else index | served
    return await respond_json([{"name": name} | listed[name] for name in sorted(listed)])


def wants_only_ready(document: Any) -> bool:
    return isinstance(document, dict) and document.get("ready") is True


async def _aside_if(large: bool, function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.to_thread(function, *arguments) if large else function(*arguments)


def _split(chunks: list[bytes], stated: str | None) -> tuple[list[bytes], memoryview]:
    if stated is None:
        return chunks, memoryview(b"")
    body = b"".join(chunks)
    if not (stated.isdecimal() and len(stated) < 20 and 0 < int(stated) <= len(body)):
        problem = f"Inference-Header-Content-Length is {stated!r:.40}"
        raise BadInput(f"{problem}; it must be the length of the JSON at the start of the body's {len(body)} bytes")
    return [body[: int(stated)]], memoryview(body)[int(stated) :]


async def _predict(request: Request, asked: InferRequest, arrays: dict[str, Array], large: bool) -> Response:
    parameters, context, model = asked.parameters, context_of(request), await named_model(request)
    if parameters.sequence_start or parameters.sequence_end or parameters.step is not None or parameters.window:
        raise BadInput("sequence_start, sequence_end, step and window need a sequence_id other than 0 or an empty one")
    oip_wire.check_outputs(asked, model.signature.outputs)
    codec = context.service.versions.codec(model)
    batches = await _aside_if(large, codec.read_request, arrays)
    async with context.predicting(codec, batches):
        outputs = (await context.service.predict(model, batches)).outputs
        if ragged := [name for name, rows in outputs.items() if isinstance(rows, list)]:
            problem = f"the rows of output {ragged[0]!r} differ in length, which a tensor can't"
            raise BadInput(f"{problem}; send them one by one")
        return await _reply(request, asked, model.manifest, {name: np.asarray(y) for name, y in outputs.items()}, None)


async def _reply(
    request: Request, asked: InferRequest, manifest: Manifest, outputs: dict[str, Array], step: int | None
) -> Response:
    labels = {output.name: output.labels for output in manifest.processing.outputs}
    classifies = any(wanted.parameters.classification for wanted in asked.outputs or ())
    size = sum(array.nbytes for array in outputs.values())
    large = size > (SMALL_CLASSIFICATION_BYTES if classifies else SMALL_BODY_BYTES)
    entries, blobs = await _aside_if(large, oip_wire.write_outputs, asked, outputs, labels)
    reply = {"model_name": request.path_params["name"], "model_version": wanted_version(request) or CURRENT}
    if asked.id is not None:
        reply["id"] = asked.id
    reply["parameters"] = {"version": manifest.version} | ({} if step is None else {"step": step})
    pieces = await replies.encode(reply | {"outputs": entries})
    response = respond(pieces + blobs, media_type="application/octet-stream" if blobs else JSON)
    if blobs:
        response.headers[HEADER_LENGTH] = str(sum(map(len, pieces)))
    return response


def _tensors(request: Request, model: Model) -> list[list[dict[str, Any]]]:
    describe = context_of(request).service.versions.codec(model).describe
    return [
        [
            {
                "name": listed["name"],
                "datatype": DATATYPES.get(listed["dtype"], "INVALID"),
                "shape": [axis if isinstance(axis, int) else -1 for axis in listed["shape"]],
            }
            for listed in map(describe, tensors)
        ]
        for tensors in (model.signature.inputs, model.signature.outputs)
    ]
