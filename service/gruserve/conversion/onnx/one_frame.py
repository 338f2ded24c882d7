"""Rewrites a streaming graph for steps of one frame, where plain matrix products cost less than a fused node."""

from collections.abc import Container
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, shape_inference

from gruserve.bundle import Signature
from gruserve.conversion.onnx.builder import Builder
from gruserve.conversion.onnx.edit import FUSED, attributes, slot, tidy
from gruserve.conversion.onnx.unfuse import Cell, activations_of

# The file repeats the weights, and with more of them it would gain little.
MAX_BYTES = 2**24
Shape = tuple[int | str, ...]


def write_one_frame_graph(source: Path, signature: Signature, file: Path) -> None:
    """Writes nothing where there is nothing to gain."""
    if not (signature.streams and signature.batches) or source.stat().st_size > MAX_BYTES:
        return
    model = onnx.load(source, load_external_data=False)
    weights = {tensor.name for tensor in model.graph.initializer if tensor.data_type == TensorProto.FLOAT}
    b, nodes = Builder.of(model), [node for node in model.graph.node if _is_plain(node, weights)]
    if not nodes:
        return
    for node in nodes:
        _Step(b, node).replace()
    tidy(model.graph)
    declared = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    for tensor in signature.inputs:
        if tensor.time_axis is not None:
            declared[tensor.name][tensor.time_axis].dim_value = 1
    del model.graph.value_info[:]
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    _skip_reshaping(model)
    onnx.save(model, file)


def _is_plain(node: NodeProto, weights: Container[str]) -> bool:
    settings = attributes(node) if node.op_type in FUSED else {"layout": 1}
    is_forward = settings.get("direction", "forward") == "forward" and not settings.get("layout")
    return is_forward and node.input[1] in weights and node.input[2] in weights


class _Step(Cell):
    """Each gate has its own products: splitting a shared one would cost more."""

    def __init__(self, b: Builder, node: NodeProto) -> None:
        super().__init__(b, b, node, np.float32, 0, activations_of(node, 1))
        self.frame = b.squeeze(node.input[0], 0)

    def replace(self) -> None:
        b, node = self.body, self.node
        zeros = b.zeros(self.dtype, b.size(self.frame, 0), self.units)
        given = [slot(node.input, index) for index in self.state_slots]
        after = self.advance(*(b.squeeze(name, 0) if name else zeros for name in given))
        if lengths := slot(node.input, 4):
            # As onnxruntime does, an empty row ends with a zero state.
            is_real = b.unsqueeze(b.cast(lengths, np.bool_), 1)
            after = [self.op("Where", is_real, state, 0) for state in after]
        b.replace(node, [b.unsqueeze(after[0], 0, 1), *(b.unsqueeze(state, 0) for state in after)])

    def from_frame(self, gate: int) -> str:
        return self._product(self.frame, 1, gate, self.part(self.input_bias, gate))

    def from_state(self, gate: int, hidden: str) -> str:
        return self._product(hidden, 2, gate, self.part(self.recurrent_bias, gate))

    def summed(self, gate: int, hidden: str) -> str:
        biases = self.op("Add", self.input_bias, self.recurrent_bias)
        return self._product(hidden, 2, gate, self._product(self.frame, 1, gate, self.part(biases, gate)))

    def _product(self, x: str, kernel: int, gate: int, added: str) -> str:
        return self.op("Gemm", x, self.part(self.body.transpose(self.input(kernel), 1, 0), gate), added)


def _skip_reshaping(model: ModelProto) -> None:
    """With one frame, most changes of layout move nothing. Each run of those becomes one node, or none."""
    b, graph = Builder.of(model), shape_inference.infer_shapes(model).graph
    shapes: dict[str, Shape] = {
        value.name: tuple(dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    origins: dict[str, str] = {}
    for node in list(model.graph.node):
        if node.op_type not in ("Identity", "Squeeze", "Unsqueeze", "Transpose") or node.output[0] not in shapes:
            continue
        given, name, shape = node.input[0], node.output[0], shapes[node.output[0]]
        axes = attributes(node).get("perm", range(len(shape))[:: -1 if node.op_type == "Transpose" else 1])
        order = [axis for axis, size in zip(axes, shape, strict=False) if size != 1]
        if order != sorted(order) or sum(isinstance(size, str) for size in shape) != 1:
            continue
        origins[name] = origin = origins.get(given, given)
        if shapes.get(origin) == shape:
            b.replace(node, [origin])
        elif origin != given:
            b.replace(node, [b.op("Reshape", origin, b.ints(*(-1 if isinstance(n, str) else n for n in shape)))])
    tidy(model.graph)
