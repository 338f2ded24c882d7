"""The messages of the Open Inference Protocol, with Triton's binary and classification extensions."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

from gruserve.arguments import MAX_STEP
from gruserve.bundle import Array, Tensor
from gruserve.engine.tensors import TensorReader, check_nesting
from gruserve.engine.top import top_of
from gruserve.errors import BadInput, TooLarge

DATATYPES = {
    "bool": "BOOL", "int8": "INT8", "int16": "INT16", "int32": "INT32", "int64": "INT64", "uint8": "UINT8",
    "uint16": "UINT16", "uint32": "UINT32", "uint64": "UINT64", "float16": "FP16", "float32": "FP32",
    "float64": "FP64", "str": "BYTES",
}  # fmt: skip
DTYPES: dict[str, Any] = {datatype: dtype for dtype, datatype in DATATYPES.items()}
LENGTH = struct.Struct("<I")
MAX_STRINGS = 2**20
MAX_TENSORS = 1024
# The request, its inputs, one of them, and its shape or parameters.
HEAD_DEPTH = 4

Count = Annotated[int, Meta(ge=0, le=MAX_STEP)]


class InputParameters(Struct):
    binary_data_size: Count | None = None
    shared_memory_region: Any = None


class Input(Struct):
    """`data` is the JSON's list until `read_request` has made it an array."""

    name: str
    shape: Annotated[list[Annotated[int, Meta(ge=0, le=2**31)]], Meta(max_length=16)]
    datatype: str
    data: Any = None
    parameters: InputParameters = field(default_factory=InputParameters)


class OutputParameters(Struct):
    binary_data: bool | None = None
    classification: Count = 0
    shared_memory_region: Any = None


class Output(Struct):
    name: str
    parameters: OutputParameters = field(default_factory=OutputParameters)


class Parameters(Struct):
    """`step` and `window` are our own. Others, such as `priority`, are hints that change no answer."""

    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False
    binary_data_output: bool = False
    step: Count | None = None
    window: Count | bool | None = None


class InferRequest(Struct):
    inputs: Annotated[list[Input], Meta(max_length=MAX_TENSORS)]
    id: str | None = None
    parameters: Parameters = field(default_factory=Parameters)
    outputs: Annotated[list[Output], Meta(max_length=MAX_TENSORS)] | None = None


def read_request(document: Any) -> InferRequest:
    """For a large body this runs in the parser process."""
    check_nesting(document)
    try:
        request = msgspec.convert(_normalized(document, HEAD_DEPTH), InferRequest)
        f"{request.id}{request.parameters.sequence_id}".encode()
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"the inference request is wrong: {error!s:.200}") from None
    for role, tensors in ("input", request.inputs), ("output", request.outputs or []):
        if len({tensor.name for tensor in tensors}) < len(tensors):
            raise BadInput(f"an {role} is named twice; name each once")
        if any(tensor.parameters.shared_memory_region is not None for tensor in tensors):
            raise BadInput(f"an {role} names shared memory, which gruserve does not use; send it in the body")
    for given in request.inputs:
        if given.datatype not in DTYPES:
            raise _wrong(given, f"has the datatype {given.datatype!r:.40}; expected one of {', '.join(DTYPES)}")
        if not math.prod(given.shape):
            raise _wrong(given, f"has no rows or no frames: its shape is {given.shape}")
        if (given.data is None) == (given.parameters.binary_data_size is None):
            raise _wrong(given, 'must have either "data" or the parameter "binary_data_size"')
        if given.data is not None:
            given.data = _from_json(given)
    return request


def read_parameters(given: dict[str, Any]) -> Parameters:
    try:
        return msgspec.convert(given, Parameters)
    except msgspec.ValidationError as error:
        raise BadInput(f"the parameters are wrong: {error!s:.200}") from None


def read_tensors(request: InferRequest, binary: memoryview) -> dict[str, Array]:
    arrays, start = {}, 0
    for given in request.inputs:
        size = given.parameters.binary_data_size
        if size is not None and start + size > len(binary):
            raise _wrong(given, f"states {size} bytes, but {len(binary) - start} are left after the JSON")
        arrays[given.name] = given.data if size is None else _from_bytes(given, binary[start : (start := start + size)])
    if start != len(binary):
        raise BadInput(f"the body has {len(binary) - start} bytes more than its inputs state; check binary_data_size")
    return arrays


def check_outputs(request: InferRequest, tensors: Sequence[Tensor]) -> None:
    """Before anything runs, so that a step is not applied and then refused."""
    by_name = {tensor.name: tensor for tensor in tensors}
    for wanted in request.outputs or [Output(name) for name in by_name]:
        if (tensor := by_name.get(wanted.name)) is None:
            raise BadInput(f"there is no output {wanted.name!r:.100}; the model has {list(by_name)}")
        if tensor.dtype not in DATATYPES:
            raise BadInput(f"output {tensor.name!r} is {tensor.dtype}, which this protocol lacks; use /predict")
        if wanted.parameters.classification and not (tensor.shape and isinstance(tensor.shape[-1], int)):
            raise BadInput(f"output {tensor.name!r} has no classes on its last axis; ask for it without class_count")


def write_outputs(
    request: InferRequest, arrays: Mapping[str, Array], labels: Mapping[str, Sequence[str]]
) -> tuple[list[dict[str, Any]], list[bytes]]:
    """The outputs' JSON, and the bytes that follow it. A window that is not full enough to answer has no outputs."""
    entries, blobs = [], []
    for wanted in request.outputs or [Output(name) for name in arrays]:
        if (array := arrays.get(wanted.name)) is None:
            continue
        count, binary = wanted.parameters.classification, wanted.parameters.binary_data
        if count:
            array = _classify(array, count, labels.get(wanted.name, ()))
        datatype = "BYTES" if count else DATATYPES[array.dtype.name]
        entry: dict[str, Any] = {"name": wanted.name, "datatype": datatype, "shape": list(array.shape)}
        if request.parameters.binary_data_output if binary is None else binary:
            blobs.append(b"".join(map(_sized, array.flat)) if count else array.tobytes())
            entry["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            entry["data"] = array.ravel()
        entries.append(entry)
    return entries, blobs


def _normalized(value: Any, depth: int) -> Any:
    """As on every route, 2.0 is a valid integer and null means absent: that is how some languages write them."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    if depth and isinstance(value, list) and len(value) <= MAX_TENSORS:
        return [_normalized(item, depth - 1) for item in value]
    if depth and isinstance(value, dict):
        present = [(key, item) for key, item in value.items() if item is not None]
        return {key: item if key == "data" else _normalized(item, depth - 1) for key, item in present}
    return value


def _wrong(given: Input, problem: str) -> BadInput:
    return BadInput(f"input {given.name!r:.100} {problem}")


def _from_json(given: Input) -> Array:
    data, dtype = given.data, DTYPES[given.datatype]
    check_nesting(data)
    nested = isinstance(data, list) and bool(data) and isinstance(data[0], list)
    shape = tuple(given.shape) if nested else (math.prod(given.shape),)
    if dtype != "str":
        # Digits that float32 would drop may matter to a scaler. The model decides about gaps.
        tensor = Tensor(given.name[:100], "float64" if dtype.startswith("float") else dtype, shape)
        return (
            TensorReader("input", tensor, batched=True, gaps=dtype.startswith("float")).read(data).reshape(given.shape)
        )
    for _ in shape[1:]:
        data = [item for row in data for item in (row if isinstance(row, list) else [None])]
    if not isinstance(data, list) or len(data) != math.prod(shape) or not all(isinstance(item, str) for item in data):
        raise _wrong(given, f"must hold {math.prod(shape)} strings, as its shape {given.shape} says")
    return np.array(data, object).reshape(given.shape)


def _from_bytes(given: Input, data: memoryview) -> Array:
    count, dtype = math.prod(given.shape), DTYPES[given.datatype]
    if dtype != "str":
        if len(data) != (size := count * np.dtype(dtype).itemsize):
            raise _wrong(given, f"of shape {given.shape} and {given.datatype} needs {size} bytes, not {len(data)}")
        return np.frombuffer(data, dtype).reshape(given.shape).copy()
    if count > MAX_STRINGS:
        raise TooLarge(f"input {given.name!r:.100} has {count} strings, over the limit of {MAX_STRINGS}; send fewer")
    texts, end = [], 0
    try:
        for _ in range(count):
            start = end + LENGTH.size
            end = start + LENGTH.unpack_from(data, end)[0]
            texts.append(str(data[start:end], "utf-8"))
    except (struct.error, UnicodeError):
        end = -1
    if end != len(data):
        raise _wrong(given, f"must hold {count} UTF-8 strings, each behind its length as a uint32")
    return np.array(texts, object).reshape(given.shape)


def _classify(scores: Array, count: int, labels: Sequence[str]) -> Array:
    """The highest scores of the last axis, each as "score:index" or "score:index:label"."""
    if len(labels) != scores.shape[-1]:
        labels = labels[1:] if scores.shape[-1] == 1 else ()
    best, highest = top_of(scores, count)
    found = zip(highest.flat, best.flat, strict=True)
    texts = [f"{score!s}:{index}" + (f":{labels[int(index)]}" if labels else "") for score, index in found]
    return np.array(texts, object).reshape(best.shape)


def _sized(text: str) -> bytes:
    data = text.encode()
    return LENGTH.pack(len(data)) + data
