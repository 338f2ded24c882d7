"""Reads and writes ONNX files. In between, large weights lie in a scratch file, so that a graph is cheap to copy."""

import hashlib
import math
import struct
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from gruserve.bundle import Array
from gruserve.conversion.onnx.edit import all_graphs, copy_of, element_type, replace_all
from gruserve.errors import Refusal

WEIGHTS = "weights"
MAX_BYTES = 2**31 - 2**20
LARGE_ELEMENTS = 4096
_ALIGNMENT = 64
_PLAIN_TYPES = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT8, TensorProto.UINT8)
_NO_BEARING_ON_ANSWERS = {
    "doc_string", "metadata_props", "producer_name", "producer_version", "model_version", "ir_version", "value_info",
}  # fmt: skip


def read_model(file: Path) -> ModelProto:
    """With its external data inside it."""
    budget = MAX_BYTES - file.stat().st_size
    if budget < 0:
        raise Refusal(f"it is larger than the limit of {MAX_BYTES} bytes")
    try:
        model: ModelProto = ModelProto.FromString(file.read_bytes())
    except DecodeError as error:
        raise Refusal(f"it is damaged, or nested too deeply ({error}); copy or export it again") from error
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise Refusal("it holds no complete ONNX graph, so it may be cut short; copy or export it again")
    for tensor in _tensors(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            budget -= _load_external(tensor, file.parent, budget)
    return model


def _tensors(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for item in [value] if isinstance(value, Message) else value:
                yield from _tensors(item)


def _load_external(tensor: TensorProto, folder: Path, budget: int) -> int:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    file = (folder / location).resolve()
    what = f"the weights of {tensor.name!r} are in {location!r}"
    if PureWindowsPath(location).anchor or not file.is_relative_to(folder.resolve()):
        raise Refusal(f"{what}, outside the model's folder; export it again with its external data beside it")
    if not file.is_file():
        raise Refusal(f"{what}, which is missing; copy that file too")
    size, offset = file.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if offset < 0 or length < 0 or offset + length > size:
        raise Refusal(f"{what}, which is too short; copy that file again")
    if length > budget:
        raise Refusal(f"with its external data it is larger than the limit of {MAX_BYTES} bytes")
    with file.open("rb") as stream:
        stream.seek(offset)
        tensor.raw_data = stream.read(length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    return length


def digest_of(model: ModelProto) -> str:
    """Walks the fields itself, since protobuf promises no stable serialisation."""
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, TensorProto) and value.data_type != TensorProto.STRING:
            add(f"{value.name} {value.data_type} {list(value.dims)}")
            add(_raw(value))
        elif isinstance(value, Message):
            for field, inner in value.ListFields():
                if field.name not in _NO_BEARING_ON_ANSWERS:
                    add(field.number)
                    for item in [inner] if isinstance(inner, Message | str | bytes | int | float) else inner:
                        add(item)
            add(0)
        else:
            data = value if isinstance(value, bytes) else repr(value).encode()
            digest.update(struct.pack("<Q", len(data)))
            digest.update(data)

    add(model)
    return digest.hexdigest()


def _raw(tensor: TensorProto) -> bytes:
    packed = tensor if tensor.HasField("raw_data") else numpy_helper.from_array(numpy_helper.to_array(tensor))
    return bytes(packed.raw_data)


def count_weights(model: ModelProto) -> int:
    whole_numbers = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
    tensors = [tensor for graph in all_graphs(model.graph) for tensor in graph.initializer]
    return sum(math.prod(tensor.dims) for tensor in tensors if tensor.dims and tensor.data_type not in whole_numbers)


def set_weights_aside(model: ModelProto, scratch: Path) -> None:
    with (scratch / WEIGHTS).open("ab") as stream:
        for tensor in (tensor for tensor in model.graph.initializer if not tensor.external_data):
            if math.prod(tensor.dims) >= LARGE_ELEMENTS and tensor.data_type in _PLAIN_TYPES:
                stream.write(bytes(-stream.tell() % _ALIGNMENT))
                place = {"location": WEIGHTS, "offset": stream.tell(), "length": stream.write(_raw(tensor))}
                tensor.CopyFrom(TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
                tensor.data_location = TensorProto.EXTERNAL
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))


def array_of(tensor: TensorProto, scratch: Path) -> Array:
    """Leaves the tensor as it is, where onnx would load its data into it."""
    copy = TensorProto()
    copy.CopyFrom(tensor)
    return numpy_helper.to_array(copy, str(scratch))


def write_model(model: ModelProto, scratch: Path, file: Path) -> None:
    """One self-contained file."""
    model = copy_of(model)
    aside: dict[str, Array] = {}
    for tensor in (tensor for tensor in model.graph.initializer if tensor.external_data):
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type).newbyteorder("<")
        offset = int(tensor.external_data[1].value)
        aside[tensor.name] = np.memmap(scratch / WEIGHTS, dtype, "r", offset, tuple(tensor.dims))
    replace_all(model.graph.initializer, [tensor for tensor in model.graph.initializer if not tensor.external_data])
    write_with_constants(file, model, aside)


def write_with_constants(file: Path, model: ModelProto, constants: dict[str, Array]) -> None:
    """Protobuf would hold three more copies of each array, so their bytes are framed here and go straight to disk.

    `model` is left without its graph.
    """
    heads = []
    for name, array in constants.items():
        head = TensorProto(name=name, dims=array.shape, data_type=element_type(array.dtype)).SerializeToString()
        head += _frame(TensorProto.RAW_DATA_FIELD_NUMBER, array.nbytes)
        heads.append(_frame(GraphProto.INITIALIZER_FIELD_NUMBER, len(head) + array.nbytes) + head)
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    size = len(graph) + sum(map(len, heads)) + sum(array.nbytes for array in constants.values())
    with file.open("wb") as stream:
        stream.write(model.SerializeToString() + _frame(ModelProto.GRAPH_FIELD_NUMBER, size) + graph)
        for head, array in zip(heads, constants.values(), strict=True):
            stream.write(head)
            stream.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data)


def _frame(field_number: int, length: int) -> bytes:
    """What stands before a length-delimited protobuf field: its tag and its length, as varints."""
    encoded = bytearray()
    for number in (field_number << 3 | 2, length):
        while number >= 0x80:
            encoded.append(number & 0x7F | 0x80)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)
