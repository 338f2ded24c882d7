"""Reads JSON requests. These functions run on the event loop, or for a large body in the parser process."""

import json
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
import orjson

from gruserve.api.schemas import Request, StepRequest
from gruserve.arguments import MAX_STEP, Extras, read_extras, whole_number
from gruserve.engine.batches import Batch
from gruserve.engine.codec import Codec
from gruserve.engine.limits import MAX_NESTING
from gruserve.engine.tensors import check_nesting, kind_of
from gruserve.errors import BadInput, TooLarge
from gruserve.sessions.layout import Layout

R = TypeVar("R", bound=Request)


class _UsualStep(Request, gc=False):
    inputs: Any = None
    step: Annotated[int, msgspec.Meta(ge=0, le=MAX_STEP)] | None = None
    top: Annotated[int, msgspec.Meta(ge=1, le=MAX_STEP)] | None = None


_decode_step = msgspec.json.Decoder(_UsualStep).decode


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


def read_request(document: Any, schema: type[R]) -> R:
    try:
        return msgspec.convert(document, schema)
    except (msgspec.ValidationError, UnicodeError) as error:
        check_nesting(document)
        problem = f"wrong: {error!s:.200}" if isinstance(document, dict) else kind_of(document)
        fields = ", ".join(schema.__struct_fields__) or "nothing in it"
        raise BadInput(f"the body is {problem}; expected an object with {fields}") from None


def read_head(document: Any, schema: type[R]) -> R:
    """The request without its tensors: each is replaced by whether it was given."""
    head = read_request(document, schema)
    for name in ("inputs", "state"):
        if name in schema.__struct_fields__:
            setattr(head, name, getattr(head, name) is not None)
    if getattr(head, "state", False) and getattr(head, "version", None) is None:
        raise BadInput('a state must come with the "version" that made it')
    return head


def read_step(body: bytes, number: int, is_gone: Callable[[], bool]) -> tuple[Any, int, Extras | None]:
    """The inputs of a small step, its number, which is its own if it gives one, and what else it wants."""
    try:
        usual = _decode_step(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        request = read_request(parse_json(body), StepRequest)
        return request.inputs, number_of(request, number), read_extras(request.generate, request.top, is_gone)
    extras = None if usual.top is None else Extras(None, usual.top, is_gone)
    return usual.inputs, number if usual.step is None else usual.step, extras


def number_of(request: StepRequest, otherwise: int) -> int:
    return otherwise if request.step is None else whole_number("step", request.step)


def read_batches(document: Any, codec: Codec) -> list[Batch]:
    continues = bool(document.get("return_state"))
    return codec.read_request(document.get("inputs"), document.get("state"), continues=continues)


def read_start(document: Any, layout: Layout) -> tuple[bytes, bytes]:
    return layout.read_start(document.get("inputs"), document.get("state"))


def read_state(document: Any, layout: Layout) -> bytes:
    return layout.read_state(document["state"])


def read_step_inputs(document: Any, layout: Layout) -> tuple[bytes, bytes]:
    """With the packing's tag in its place, which means the same in another process."""
    packing, data = layout.read_values(document.get("inputs"))
    return packing.tag, data
