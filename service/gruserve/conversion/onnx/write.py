"""Writes an ONNX file without another copy of its weights in memory."""

from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from gruserve.bundle import Array
from gruserve.conversion.onnx.edit import element_type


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
