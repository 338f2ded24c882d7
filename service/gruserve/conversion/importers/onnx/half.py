"""Has a float16 graph compute in float32.

onnxruntime can crash as it optimises a fused node of float16, and a state that is rounded after each step would make
the answers depend on how a sequence is cut.
"""

from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from gruserve.conversion.onnx import edit
from gruserve.conversion.onnx.builder import Builder
from gruserve.conversion.onnx.files import array_of, set_weights_aside

_HALF = TensorProto.FLOAT16


def should_widen(model: ModelProto, types: dict[str, int]) -> bool:
    """Any other recurrent graph streams as it is, and its stored sessions may hold state of float16."""
    recurrent = [node for node in edit.all_nodes(model.graph) if node.op_type in (*edit.FUSED, "Loop", "Scan")]
    if recurrent:
        return any(node.op_type in edit.FUSED and types.get(node.input[1]) == _HALF for node in recurrent)
    return any(node.op_type in ("MatMul", "Gemm") and types.get(node.input[1]) == _HALF for node in model.graph.node)


def widen(model: ModelProto, scratch: Path) -> None:
    """Inputs and outputs keep their types."""
    b, outermost = Builder.of(model), model.graph
    for graph in edit.all_graphs(outermost):
        attributes = [entry for node in graph.node for entry in node.attribute]
        for tensor in (*graph.initializer, *(entry.t for entry in attributes)):
            if tensor.data_type == _HALF:
                tensor.CopyFrom(numpy_helper.from_array(array_of(tensor, scratch).astype(np.float32), tensor.name))
        for entry in attributes:
            if entry.name in ("to", "dtype") and entry.i == _HALF:
                entry.i = TensorProto.FLOAT
        for value in graph.value_info if graph is outermost else (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == _HALF:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
    ports = [value for value in (*outermost.input, *outermost.output) if value.type.tensor_type.elem_type == _HALF]
    wide, inputs = {value.name: b.fresh("wide") for value in ports}, {value.name for value in outermost.input}
    narrow = {inner: name for name, inner in wide.items()}
    edit.rename(outermost, wide)
    for value in ports:
        value.name = narrow[value.name]
    for name, inner in wide.items():
        if name in inputs:
            b.node("Cast", [name], [inner], to=TensorProto.FLOAT)
        else:
            b.node("Cast", [inner], [name], to=_HALF)
    edit.tidy(outermost)
    set_weights_aside(model, scratch)
