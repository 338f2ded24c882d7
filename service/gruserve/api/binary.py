"""The binary layouts: a step's reply, the messages of WS /stream, and the bodies of /predict. All are little-endian."""

import math
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import orjson

from gruserve.api.problems import problem_of
from gruserve.api.schemas import PredictRequest
from gruserve.arguments import UNNUMBERED
from gruserve.bundle import Array, Tensor
from gruserve.engine.batches import Batch, Rows
from gruserve.engine.codec import Codec
from gruserve.engine.model import Model
from gruserve.errors import BadInput, TooLarge
from gruserve.sessions.steps import Outcome, Reply

MEDIA_TYPE = "application/octet-stream"
MAX_HEADER_BYTES = 2**16
MAX_KEPT_CONTENTS_BYTES = 2**13
STEP_HEAD = struct.Struct("<QQ")
STREAM_HEAD = struct.Struct("<II")
HEADER_SIZE = struct.Struct("<I")
STREAM_PARTS = "count, size of the ids, step numbers, sizes, ids, steps"


def step_reply(reply: Reply) -> bytes:
    return STEP_HEAD.pack(reply.step, reply.packing.frames) + reply.outputs


def read_stream_message(
    message: bytes, owner: str, max_steps: int
) -> tuple[list[str], tuple[int, ...], Sequence[bytes]]:
    """The key, number and binary message of each step."""
    count, ids_size = STREAM_HEAD.unpack_from(message) if len(message) >= STREAM_HEAD.size else (0, 0)
    sizes_start = STREAM_HEAD.size + 8 * count
    start = sizes_start + 4 * count + ids_size
    if not count or start > len(message):
        raise BadInput(
            f"a message of {len(message)} bytes can't hold the {count} steps that it states ({STREAM_PARTS})"
        )
    if count > max_steps:
        raise TooLarge(f"{count} steps are more than the limit of {max_steps} in a message; send them in parts")
    read = _read_contents if start - sizes_start <= MAX_KEPT_CONTENTS_BYTES else _read_contents.__wrapped__
    keys, sizes, record = read(owner, message[sizes_start:start], count, len(message) - start)
    numbers = struct.unpack_from(f"<{count}q", message, STREAM_HEAD.size)
    if min(numbers) < UNNUMBERED:
        raise BadInput(f"a step's number must be from 0 up, or {UNNUMBERED} for none, but one is {min(numbers)}")
    if record is not None:
        return keys, numbers, np.ndarray(count, record, message, start).tolist()
    return keys, numbers, [message[start : (start := start + size)] for size in sizes]


@lru_cache(64)
def _read_contents(owner: str, contents: bytes, count: int, total: int) -> tuple[list[str], tuple[int, ...], Any]:
    """The keys, the sizes, and a dtype of that size if all are alike. A connection sends these again and again."""
    sizes, ids = struct.unpack_from(f"<{count}I", contents), contents[4 * count :]
    if (id_count := ids.count(b"\n") + 1) != count or sum(sizes) != total:
        found = f"has {id_count} ids and {total} bytes of steps"
        raise BadInput(f"the message states {count} steps of {sum(sizes)} bytes in all, but {found} ({STREAM_PARTS})")
    keys = (owner + ids.decode(errors="replace").replace("\n", "\n" + owner)).split("\n")
    return keys, sizes, np.dtype((np.void, sizes[0])) if total and sizes.count(sizes[0]) == count else None


def stream_reply(outcomes: Sequence[Outcome]) -> bytes:
    head, statuses = STEP_HEAD.pack, [200] * len(outcomes)
    bodies = [head(one.step, one.packing.frames) + one.outputs if type(one) is Reply else b"" for one in outcomes]
    for place, outcome in enumerate(() if all(bodies) else outcomes):
        if isinstance(outcome, Exception):
            statuses[place], bodies[place] = problem_of(outcome)
    return struct.pack(f"<{2 + 2 * len(bodies)}I", len(bodies), 0, *statuses, *map(len, bodies)) + b"".join(bodies)


class Plan:
    """How a body without state was read. Of another with the same head, only the values need checking."""

    def __init__(self, model: Model, codec: Codec, request: PredictRequest, first: Batch, start: int) -> None:
        self.model, self.codec, self.request = model, codec, request
        self._first = first
        self._zeros = {tensor.name: first.feeds[tensor.name] for tensor in model.signature.state}
        self._views = []
        for tensor in model.signature.inputs:
            array = first.feeds[tensor.name]
            check = codec.reader("input", tensor, batched=True).check_values
            self._views.append((tensor.name, array.shape, array.dtype, start, check))
            start += array.nbytes
        self.size = start

    def batch_of(self, body: bytes) -> Batch:
        feeds = dict(self._zeros)
        for name, shape, dtype, start, check in self._views:
            feeds[name] = array = _aligned(np.ndarray(shape, dtype, body, start))
            check(array)
            if name in self.codec.scaled:
                feeds[name] = self.codec.scale(name, array)
        return Batch(feeds, self._first.rows, self._first.frames, None, self._first.as_one_call)


def head_of(body: bytes) -> bytes:
    """All that comes before the tensors."""
    size = HEADER_SIZE.unpack_from(body)[0] if len(body) >= HEADER_SIZE.size else 0
    end = HEADER_SIZE.size + size
    if not 0 < size <= MAX_HEADER_BYTES or end > len(body):
        layout = f"its header's size as a uint32 (at most {MAX_HEADER_BYTES}), then that header in JSON"
        raise BadInput(f"a binary body must start with {layout}; for plain JSON, send Content-Type: application/json")
    return body[:end]


def read_tensors(header: dict[str, Any], body: bytes, start: int, codec: Codec) -> dict[str, Any]:
    """The header, with its tensor in the place of each shape."""
    document = dict(header)
    for field, role, tensors in ("inputs", "input", codec.signature.inputs), ("state", "state", codec.signature.state):
        if field == "inputs" or header.get(field) is not None:
            shapes = codec.by_name(role, tensors, header.get(field))
            document[field] = arrays = {}
            for tensor in (tensor for tensor in tensors if tensor.name in shapes):
                arrays[tensor.name] = array = _view(role, tensor, shapes[tensor.name], body, start)
                start += array.nbytes
    if start != len(body):
        raise BadInput(f"the body has {len(body) - start} bytes more than its shapes need; check shapes and dtypes")
    return document


def predict_reply(reply: dict[str, Any]) -> list[bytes]:
    header, tensors = dict(reply), []
    for field in ("outputs", "state"):
        arrays: Mapping[str, Rows] | None = reply.get(field)
        if arrays is not None:
            header[field] = shapes = {}
            for name, array in arrays.items():
                if isinstance(array, list):
                    raise BadInput(f"the rows of output {name!r} differ in length; send them as JSON, or one by one")
                shapes[name] = array.shape
                tensors.append(array.tobytes())
    text = orjson.dumps(header)
    text += b" " * (-(HEADER_SIZE.size + len(text)) % 8)
    return [HEADER_SIZE.pack(len(text)) + text, *tensors]


def _view(role: str, tensor: Tensor, shape: Any, body: bytes, start: int) -> Array:
    title = f"{role} {tensor.name!r}"
    ranks = len(tensor.shape), len(tensor.shape) - len(tensor.added_axes)
    if not isinstance(shape, list) or len(shape) not in ranks or not all(map(_is_length, shape)):
        expected = f"[{', '.join(map(str, tensor.shape))}]"
        raise BadInput(f"the header must give {title} its shape {expected}, in numbers from 1 up", tensor=tensor.name)
    dtype = np.dtype(tensor.dtype)
    size = math.prod(shape) * dtype.itemsize
    if start + size > len(body):
        problem = f"{title} of shape {shape} and dtype {dtype} needs {size} bytes, but {len(body) - start} are left"
        raise BadInput(problem, tensor=tensor.name)
    return _aligned(np.ndarray(shape, dtype, body, start))


def _aligned(array: Array) -> Array:
    return array if array.flags.aligned else array.copy()


def _is_length(value: Any) -> bool:
    return type(value) is int and value > 0
