"""Reads JSON requests. These functions run on the event loop, or for a large body in the parser process."""

import json
import struct
from itertools import starmap
from typing import Annotated, Any, TypeVar

import msgspec
import orjson

from gruserve.api.schemas import MAX_STEP, Request, StepRequest
from gruserve.engine.batches import Batch
from gruserve.engine.codec import Codec
from gruserve.engine.limits import MAX_NESTING
from gruserve.engine.tensors import check_nesting, kind_of
from gruserve.errors import BadInput, TooLarge
from gruserve.sessions.layout import Layout
from gruserve.sessions.packing import Packing

R = TypeVar("R", bound=Request)
Frames = list[list[float]]


class PlainStep(Request, gc=False):
    inputs: Frames | dict[str, Frames]
    step: Annotated[int, msgspec.Meta(ge=0, le=MAX_STEP)] | None = None


_decode_plain_step = msgspec.json.Decoder(PlainStep).decode


def parse_json(body: bytes | bytearray) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        if not body.strip():
            return {}
    # This parser also takes NaN, which can then be refused with its tensor's name, and a BOM or UTF-16.
    try:
        return json.loads(body)
    except RecursionError:
        raise TooLarge(f"the body is nested deeper than the limit of {MAX_NESTING} levels") from None
    except ValueError as error:
        raise BadInput(f"the body is not valid JSON: {error!s:.200}") from None


def read_head(document: Any, schema: type[R]) -> R:
    """The request without its tensors: each is replaced by whether it was given."""
    check_nesting(document)
    fields = schema.__struct_fields__
    expected = f"expected an object with {', '.join(fields) or 'nothing in it'}"
    if not isinstance(document, dict):
        raise BadInput(f"the body is {kind_of(document)}; {expected}")
    try:
        head = msgspec.convert(document, schema)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"the body is wrong: {error!s:.200}; {expected}") from None
    for name in ("inputs", "state"):
        if name in fields:
            setattr(head, name, getattr(head, name) is not None)
    return head


def whole_number(name: str, value: float, least: int) -> int:
    if isinstance(value, bool) or not least <= value <= MAX_STEP or value != int(value):
        raise BadInput(f"{name} must be a whole number from {least} up, but is {value!s:.40}")
    return int(value)


def read_batches(document: Any, codec: Codec) -> list[Batch]:
    continues = bool(document.get("return_state"))
    return codec.read_request(document.get("inputs"), document.get("state"), continues=continues)


def read_creation(document: Any, layout: Layout) -> tuple[bytes, bytes]:
    """The inputs given once, and the first state."""
    given = layout.read_given(document.get("inputs"))
    return given, layout.zero_state if document.get("state") is None else read_state(document, layout)


def read_state(document: Any, layout: Layout) -> bytes:
    return layout.read_state(document["state"])


def read_step(document: Any, layout: Layout) -> tuple[Packing, bytes, int | None]:
    number = read_head(document, StepRequest).step
    packing, data = layout.read_step(document.get("inputs"))
    return packing, data, None if number is None else whole_number("step", number, 0)


def read_portable_step(document: Any, layout: Layout) -> tuple[bytes, bytes, int | None]:
    """With the packing's tag in its place, which means the same in another process."""
    packing, data, number = read_step(document, layout)
    return packing.tag, data, number


def read_json_step(layout: Layout, body: bytes) -> tuple[Packing, bytes, int | None]:
    """The usual step, a list of frames of floats, needs no NumPy. Any other, or a faulty one, takes the long way."""
    if layout.plain_frame is not None:
        try:
            request = _decode_plain_step(body)
            frames = request.inputs
            if isinstance(frames, dict):
                frames = frames.get(layout.inputs.tensors[0].name, []) if len(frames) == 1 else []
            data = b"".join(starmap(layout.plain_frame.pack, frames))
        except (msgspec.DecodeError, ValueError, RecursionError, OverflowError, struct.error):
            pass
        else:
            if data:
                return layout.raw_sizes.get(len(data)) or layout.read_raw(data)[0], data, request.step
    return read_step(parse_json(body), layout)
