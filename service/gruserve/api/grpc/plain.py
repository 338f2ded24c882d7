"""The usual request of a stream: a step in the midst of a sequence, with just the tensors of a binary message.

It goes to the service as its bytes, with no task and no arrays. Any other request takes `Inference.ModelInfer`.
"""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

from gruserve.api.compat.oip_sequences import session_id_of
from gruserve.api.compat.oip_wire import DATATYPES, read_parameters
from gruserve.api.compat.versions import Call
from gruserve.api.context import Context
from gruserve.api.grpc.triton import Response, parameters_of
from gruserve.api.held import UNCOUNTED_BYTES
from gruserve.arguments import UNNUMBERED
from gruserve.errors import BadInput, GruserveError, SessionExpired, UnknownSession
from gruserve.sessions.layout import Layout
from gruserve.sessions.packing import Packing
from gruserve.sessions.record import Session
from gruserve.sessions.steps import Outcome, Reply

MAX_BYTES = 2**14
# The name, datatype, shape and size of each tensor.
Fields = tuple[tuple[str, str | None, tuple[int, ...], int], ...]


class _NotPlain(BadInput):
    pass


def submit(context: Context, owner: str, request: Any, done: Callable[[Any], None]) -> bool:
    """Gives whether it took the request. `done` gets the response, an error, or None if it must take the other way."""
    name, blobs = request.model_name, list(request.raw_input_contents)
    data, wanted = b"".join(blobs), tuple([each.name for each in request.outputs if not each.parameters])
    if request.model_version or len(wanted) != len(request.outputs) or len(blobs) != len(request.inputs):
        return False
    if request.ByteSize() > MAX_BYTES or any(each.parameters for each in request.inputs):
        return False
    fields = tuple(
        [(x.name, x.datatype, tuple(x.shape), len(blob)) for x, blob in zip(request.inputs, blobs, strict=True)]
    )

    def read(layout: Layout, session: Session | None = None) -> tuple[Packing, bytes]:
        packing = layout.raw_sizes.get(len(data))
        if packing is None or not _fits(layout, packing, fields, wanted) or (session and session.model != name):
            raise _NotPlain("")
        return packing, data

    def answer(outcomes: list[Outcome]) -> None:
        if isinstance(outcome := outcomes.pop(), Reply):
            done(_response(Call(context, owner, name, ""), request.id, outcome, wanted))
        else:
            done(None if isinstance(outcome, _NotPlain | UnknownSession | SessionExpired) else outcome)

    try:
        asked = read_parameters(parameters_of(request))
        if not asked.sequence_id or asked.sequence_start or asked.sequence_end or not name:
            return False
        read(context.service.versions.layout(context.catalog.current(name), None))
        key, number = owner + session_id_of(name, asked.sequence_id), UNNUMBERED if asked.step is None else asked.step
        context.service.submit([key], [number], [read], answer, pipelined=False)
    except GruserveError:
        return False
    return True


@lru_cache(256)
def _fits(layout: Layout, packing: Packing, fields: Fields, wanted: tuple[str, ...]) -> bool:
    outputs = layout.outputs.tensors
    is_small = layout.reply_values(packing) < UNCOUNTED_BYTES
    are_known = {tensor.name for tensor in outputs if tensor.dtype in DATATYPES}.issuperset(
        wanted or [t.name for t in outputs]
    )
    rows_come_first = all(tensor.batch_axis == 0 for tensor in (*packing.tensors, *outputs))
    return fields == _fields_of(packing) and rows_come_first and is_small and are_known


def _fields_of(packing: Packing) -> Fields:
    return tuple(
        (name, DATATYPES.get(dtype.name), (1, *shape), prod(shape) * dtype.itemsize)
        for name, dtype, shape in packing.fields
    )


def _response(call: Call, id: str, reply: Reply, wanted: tuple[str, ...]) -> Any:
    version = reply.layout.codec.manifest.version
    head, parts = _head_of(reply.packing, wanted, call.name, call.shown(version), version)
    (response := Response.FromString(head)).id = id
    response.parameters["step"].int64_param = reply.step
    response.raw_output_contents.extend([reply.outputs[part] for part in parts])
    return response


@lru_cache(256)
def _head_of(
    packing: Packing, wanted: tuple[str, ...], model: str, shown: str, version: str
) -> tuple[bytes, list[slice]]:
    """What such responses have in common, and where their tensors lie in a reply's bytes."""
    head, found, end = Response(model_name=model, model_version=shown), {}, 0
    head.parameters["version"].string_param = version
    for name, datatype, shape, size in _fields_of(packing):
        found[name] = {"name": name, "datatype": datatype, "shape": shape}, slice(end, end := end + size)
    given = [found[name] for name in wanted or found if name in found]
    for entry, _ in given:
        head.outputs.add(**entry)
    return head.SerializeToString(), [part for _, part in given]
