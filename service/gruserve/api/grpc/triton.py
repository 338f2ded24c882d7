"""The Open Inference Protocol over gRPC, as Triton's clients speak it."""

from collections.abc import Hashable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gruserve.api.bodies import SMALL_BODY_BYTES
from gruserve.api.compat import oip_answers, oip_wire
from gruserve.api.compat.oip_answers import aside_if
from gruserve.api.compat.oip_wire import DTYPES, InferRequest
from gruserve.api.compat.versions import Call
from gruserve.api.context import Context
from gruserve.api.guard import require_health
from gruserve.bundle import Array
from gruserve.errors import BadInput, UnknownModel
from gruserve.protocols import message_type

Request, Response, StreamResponse = (
    message_type(f"inference.Model{name}") for name in ("InferRequest", "InferResponse", "StreamInferResponse")
)
MAX_KEPT_HEAD_BYTES = 1024


class Inference:
    """Each method is the call of its name: from the owner and the request to the reply, or to a dict of it."""

    def __init__(self, context: Context) -> None:
        self._context = context

    async def ServerLive(self, owner: str, request: Any) -> Any:
        require_health()
        return {"live": True}

    async def ServerReady(self, owner: str, request: Any) -> Any:
        require_health()
        return {"ready": True}

    async def ModelReady(self, owner: str, request: Any) -> Any:
        try:
            return {"ready": bool(await Call(self._context, owner, request.name, request.version).model())}
        except UnknownModel:
            return {"ready": False}

    async def ServerMetadata(self, owner: str, request: Any) -> Any:
        return oip_answers.server_metadata()

    async def ModelMetadata(self, owner: str, request: Any) -> Any:
        return await oip_answers.model_metadata(Call(self._context, owner, request.name, request.version))

    async def ModelConfig(self, owner: str, request: Any) -> Any:
        return {"config": await oip_answers.model_config(Call(self._context, owner, request.name, request.version))}

    async def RepositoryIndex(self, owner: str, request: Any) -> Any:
        return {"models": oip_answers.repository_index(self._context, request.ready)}

    async def ModelInfer(self, owner: str, request: Any) -> Any:
        large = request.ByteSize() > SMALL_BODY_BYTES
        asked, arrays = await aside_if(large, _read, request)
        call = Call(self._context, owner, request.model_name, request.model_version)
        return await oip_answers.infer(call, asked, arrays, large, partial(_write, request.id))


async def _write(id: str, reply: dict[str, Any], blobs: list[bytes]) -> Any:
    response = Response(model_name=reply["model_name"], model_version=reply["model_version"], id=id)
    for entry in reply["outputs"]:
        response.outputs.add(name=entry["name"], datatype=entry["datatype"], shape=entry["shape"])
    response.raw_output_contents.extend(blobs)
    for name, value in reply["parameters"].items():
        setattr(response.parameters[name], "string_param" if isinstance(value, str) else "int64_param", value)
    return response


def sequence_of(request: Any) -> Hashable:
    """The requests of one sequence take turns. None for one that belongs to no sequence."""
    parameters = request.parameters
    value = _value_of(parameters["sequence_id"]) if "sequence_id" in parameters else None
    return (request.model_name, str(value)) if value else None


def _value_of(parameter: Any) -> Any:
    kind = parameter.WhichOneof("parameter_choice")
    return kind and getattr(parameter, kind)


def parameters_of(message: Any) -> dict[str, Any]:
    return {name: _value_of(parameter) for name, parameter in message.parameters.items()}


def _read(request: Any) -> tuple[InferRequest, dict[str, Array]]:
    """As the same request over HTTP, with all tensors in binary. That takes them out of the message."""
    blobs = list(request.raw_input_contents) or [_bytes_of(each) for each in request.inputs]
    if len(blobs) != len(request.inputs):
        raise BadInput(f"raw_input_contents has {len(blobs)} entries for {len(request.inputs)} inputs")
    parameters = parameters_of(request)
    head = Request(inputs=request.inputs, outputs=request.outputs)
    for each in head.inputs if not request.raw_input_contents else ():
        each.ClearField("contents")
    text = head.SerializeToString()
    read = _read_head if len(text) <= MAX_KEPT_HEAD_BYTES else _read_head.__wrapped__
    tensors = read(text, tuple(map(len, blobs)))
    asked = InferRequest(tensors.inputs, None, oip_wire.read_parameters(parameters), tensors.outputs)
    asked.parameters.binary_data_output = True
    return asked, oip_wire.read_tensors(asked, memoryview(b"".join(blobs)))


@lru_cache(256)
def _read_head(text: bytes, sizes: tuple[int, ...]) -> InferRequest:
    """A client sends the same names and shapes again and again."""
    head = Request.FromString(text)
    inputs = [
        {"name": each.name, "shape": list(each.shape), "datatype": each.datatype}
        | {"parameters": parameters_of(each) | {"binary_data_size": size}}
        for each, size in zip(head.inputs, sizes, strict=True)
    ]
    outputs = [{"name": each.name, "parameters": parameters_of(each) | {"binary_data": True}} for each in head.outputs]
    return oip_wire.read_request({"inputs": inputs, "outputs": outputs})


def _bytes_of(given: Any) -> bytes:
    listed = [values for _, values in given.contents.ListFields()]
    if given.datatype not in DTYPES or len(listed) != 1:
        return b""
    if given.datatype == "BYTES" and isinstance(listed[0][0], bytes):
        return b"".join(oip_wire.LENGTH.pack(len(text)) + text for text in listed[0])
    values = np.array(listed[0])
    if values.dtype.kind == "S" or given.datatype == "BYTES":
        raise BadInput(f"input {given.name!r:.100} has contents of another type than {given.datatype}")
    with np.errstate(all="ignore"):
        cast = values.astype(DTYPES[given.datatype])
    if cast.dtype.kind != "f" and (cast != values).any():
        raise BadInput(f"input {given.name!r:.100} has contents that don't fit {given.datatype}")
    return cast.tobytes()
