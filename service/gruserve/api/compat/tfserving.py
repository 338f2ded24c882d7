"""TensorFlow Serving's REST API: predict, status and metadata."""

import base64
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from gruserve.api import replies
from gruserve.api.compat.versions import Call
from gruserve.api.context import context_of
from gruserve.api.http.routes import respond, respond_json
from gruserve.engine.batches import Batch
from gruserve.engine.codec import Codec
from gruserve.engine.tensors import check_nesting
from gruserve.errors import BadInput

SIGNATURE = "serving_default"
DTYPES = {"float16": "DT_HALF", "float32": "DT_FLOAT", "float64": "DT_DOUBLE", "str": "DT_STRING"}

router = APIRouter(prefix="/v1/models", include_in_schema=False)


class _PredictRequest(msgspec.Struct):
    signature_name: str | None = None
    instances: list[Any] | None = None
    inputs: Any = None


@router.post("/{name}:predict")
@router.post("/{name}/versions/{version}:predict")
async def predict(request: Request) -> Response:
    context = context_of(request)
    async with context.bodies.document(request) as document:
        model = await Call.of(request).model()
        codec = context.service.versions.codec(model)
        by_row, batches = await document.apply(read_request, codec)
    async with context.predicting(codec, batches):
        outputs = (await context.service.predict(model, batches)).outputs
        answer: Any = next(iter(outputs.values())) if len(outputs) == 1 else outputs
        if by_row and len(outputs) > 1:
            answer = [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]
        reply = {"predictions" if by_row else "outputs": answer}
        if codec.has_labels:
            reply["labels"] = await replies.labels_of(outputs, codec)
        return respond(await replies.encode(reply))


@router.get("/{name}")
@router.get("/{name}/versions/{version}")
async def status(request: Request) -> Response:
    return await respond_json(await status_of(Call.of(request)))


@router.get("/{name}/metadata")
@router.get("/{name}/versions/{version}/metadata")
async def metadata(request: Request) -> Response:
    return await respond_json(await metadata_of(Call.of(request)))


async def status_of(call: Call) -> dict[str, Any]:
    model = await call.model()
    versions = [call.shown(model.version)] if call.version else call.versions[::-1]
    available = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    return {"model_version_status": [{"version": version} | available for version in versions]}


async def metadata_of(call: Call) -> dict[str, Any]:
    model = await call.model()
    describe = call.context.service.versions.codec(model).describe
    signature = {
        "inputs": {tensor.name: _tensor_info(describe(tensor)) for tensor in model.signature.inputs},
        "outputs": {tensor.name: _tensor_info(describe(tensor)) for tensor in model.signature.outputs},
        "method_name": "tensorflow/serving/predict",
    }
    spec = {"name": model.name, "signature_name": "", "version": call.shown(model.version)}
    definitions = {"signature_def": {"signature_def": {SIGNATURE: signature}}}
    return {"model_spec": spec, "metadata": definitions}


def check_signature(name: str | None) -> None:
    if name not in (None, "", SIGNATURE):
        raise BadInput(f"there is no signature {name!r:.100}; use {SIGNATURE}, or leave it out")


def type_name(dtype: str) -> str:
    return DTYPES.get(dtype, f"DT_{dtype.upper()}")


def read_request(document: Any, codec: Codec) -> tuple[bool, list[Batch]]:
    """Whether the request is in row form, and its batches. For a large body this runs in the parser process."""
    check_nesting(document)
    try:
        request = msgspec.convert(document, _PredictRequest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f'the body is wrong: {error!s:.200}; expected an object with "instances" or "inputs"') from None
    if (request.instances is None) == (request.inputs is None):
        raise BadInput('the body must have either "instances" (row form) or "inputs" (column form), and not both')
    check_signature(request.signature_name)
    inputs = _by_name(request.inputs, codec) if request.instances is None else _columns(request.instances, codec)
    for tensor in codec.signature.inputs:
        if codec.describe(tensor).get("text"):
            inputs[tensor.name] = _decode_base64(tensor.name, inputs[tensor.name], depth=2)
    return request.instances is not None, codec.read_request(inputs)


def _columns(instances: list[Any], codec: Codec) -> dict[str, Any]:
    tensors = codec.signature.inputs
    if any(tensor.batch_axis != 0 for tensor in tensors + codec.signature.outputs):
        raise BadInput('"instances" needs a model whose tensors all start with the batch axis; send "inputs"')
    rows = []
    for instance in instances:
        try:
            rows.append(_by_name(instance, codec))
        except BadInput as error:
            raise BadInput(f"in instance {len(rows)}, {error}", **error.details) from None
    names = {name for row in rows for name in row} or [tensor.name for tensor in tensors]
    return {name: [row.get(name) for row in rows] for name in names}


def _by_name(values: Any, codec: Codec) -> dict[str, Any]:
    tensors = codec.signature.inputs
    if len(tensors) == 1 and _is_base64(values) and codec.describe(tensors[0]).get("text"):
        return {tensors[0].name: values}
    return dict(codec.by_name("input", tensors, values))


def _is_base64(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"}


def _decode_base64(name: str, value: Any, depth: int) -> Any:
    if isinstance(value, list) and depth:
        return [_decode_base64(name, item, depth - 1) for item in value]
    if not _is_base64(value):
        return value
    try:
        return base64.b64decode(value["b64"], validate=True).decode()
    except (TypeError, ValueError):
        raise BadInput(f'input {name!r} has a "b64" value that is not UTF-8 text in base64', tensor=name) from None


def _tensor_info(listed: dict[str, Any]) -> dict[str, Any]:
    dims = [{"size": str(axis if isinstance(axis, int) else -1), "name": ""} for axis in listed["shape"]]
    dtype = type_name(listed["dtype"])
    return {"dtype": dtype, "tensor_shape": {"dim": dims, "unknown_rank": False}, "name": f"{listed['name']}:0"}
