"""What the Open Inference Protocol answers, over HTTP or gRPC."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any, TypeVar

import numpy as np

from gruserve.api.bodies import SMALL_BODY_BYTES
from gruserve.api.compat import oip_wire
from gruserve.api.compat.oip_sequences import SequenceStep
from gruserve.api.compat.oip_wire import DATATYPES, InferRequest
from gruserve.api.compat.versions import Call
from gruserve.api.context import Context
from gruserve.bundle import Array, Manifest
from gruserve.engine.model import Model
from gruserve.errors import BadInput

T = TypeVar("T")
# Takes a reply, and the bytes of the outputs that are not in it.
Write = Callable[[dict[str, Any], list[bytes]], Awaitable[T]]
EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration", "sequence"]
PLATFORMS = {"onnx": "onnxruntime_onnx", "savedmodel": "tensorflow_savedmodel"}
SMALL_CLASSIFICATION_BYTES = 2**12


def server_metadata() -> dict[str, Any]:
    return {"name": "gruserve", "version": version("gruserve"), "extensions": EXTENSIONS}


async def model_metadata(call: Call) -> dict[str, Any]:
    model = await call.model()
    inputs, outputs = _tensors(call.context, model)
    versions = [call.shown(model.version)] if call.wanted not in (None, model.version) else call.versions
    head = {"name": model.name, "versions": versions, "platform": PLATFORMS[model.manifest.runtime]}
    return head | {"inputs": inputs, "outputs": outputs}


async def model_config(call: Call) -> dict[str, Any]:
    """Triton leaves a leading batch axis out of `dims`, and says so with a `max_batch_size` above 0."""
    model, settings = await call.model(), call.context.settings
    signature = model.signature
    batch_first = all(tensor.batch_axis == 0 for tensor in signature.inputs + signature.outputs)
    config: dict[str, Any] = {"name": model.name, "platform": PLATFORMS[model.manifest.runtime]}
    config["max_batch_size"] = min(settings.max_rows, 2**31 - 1) if batch_first else 0
    for role, tensors in zip(("input", "output"), _tensors(call.context, model), strict=True):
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
    return config


def repository_index(context: Context, only_ready: bool) -> list[dict[str, str]]:
    catalog = context.catalog
    index = {name: [{"state": "UNAVAILABLE", "reason": why}] for name, why in catalog.problems().items()}
    served = {
        model.name: [{"version": each, "state": "READY"} for each in Call(context, "", model.name, "").versions]
        for model in catalog.models()
    }
    listed = served if only_ready else index | served
    return [{"name": name} | entry for name in sorted(listed) for entry in listed[name]]


async def infer(call: Call, asked: InferRequest, arrays: dict[str, Array], large: bool, write: Write[T]) -> T:
    parameters, context = asked.parameters, call.context
    if parameters.sequence_id:
        manifest, outputs, step = await SequenceStep(call, asked, arrays).apply()
        async with context.bodies.held.building(sum([array.size for array in outputs.values()])):
            return await write(*await _reply(call, asked, manifest, outputs, step))
    model = await call.model()
    if parameters.sequence_start or parameters.sequence_end or parameters.step is not None or parameters.window:
        raise BadInput("sequence_start, sequence_end, step and window need a sequence_id other than 0 or an empty one")
    oip_wire.check_outputs(asked, model.signature.outputs)
    async with predicted(context, model, arrays, large) as outputs:
        return await write(*await _reply(call, asked, model.manifest, outputs, None))


@asynccontextmanager
async def predicted(
    context: Context, model: Model, arrays: dict[str, Array], large: bool
) -> AsyncIterator[dict[str, Array]]:
    """The reply must be written inside, so that large outputs don't pile up."""
    codec = context.service.versions.codec(model)
    batches = await aside_if(large, codec.read_request, arrays)
    async with context.predicting(codec, batches):
        outputs = (await context.service.predict(model, batches)).outputs
        if ragged := [name for name, rows in outputs.items() if isinstance(rows, list)]:
            problem = f"the rows of output {ragged[0]!r} differ in length, which a tensor can't"
            raise BadInput(f"{problem}; send them one by one")
        yield {name: np.asarray(y) for name, y in outputs.items()}


async def aside_if(large: bool, function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.to_thread(function, *arguments) if large else function(*arguments)


async def _reply(
    call: Call, asked: InferRequest, manifest: Manifest, outputs: dict[str, Array], step: int | None
) -> tuple[dict[str, Any], list[bytes]]:
    labels = {output.name: output.labels for output in manifest.processing.outputs}
    classifies = any(wanted.parameters.classification for wanted in asked.outputs or ())
    size = sum([array.nbytes for array in outputs.values()])
    large = size > (SMALL_CLASSIFICATION_BYTES if classifies else SMALL_BODY_BYTES)
    entries, blobs = await aside_if(large, oip_wire.write_outputs, asked, outputs, labels)
    reply: dict[str, Any] = {"model_name": call.name, "model_version": call.shown(manifest.version)}
    if asked.id is not None:
        reply["id"] = asked.id
    reply["parameters"] = {"version": manifest.version} | ({} if step is None else {"step": step})
    return reply | {"outputs": entries}, blobs


def _tensors(context: Context, model: Model) -> list[list[dict[str, Any]]]:
    describe = context.service.versions.codec(model).describe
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
