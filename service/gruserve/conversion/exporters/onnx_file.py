"""Writes a lowered graph as an ONNX file."""

from pathlib import Path

from onnx import NodeProto, ValueInfoProto, helper

from gruserve.bundle import Signature, Tensor, next_name
from gruserve.conversion.graph.lowering import OPSET, Lowering, onnx_type
from gruserve.conversion.onnx.edit import FUSED, reads
from gruserve.conversion.onnx.write import write_with_constants
from gruserve.errors import Refusal

IR_VERSION = 8
MAX_FILE_BYTES = 2**31 - 2**24


def write_onnx(file: Path, b: Lowering, results: dict[str, str], signature: Signature) -> None:
    nodes, needed = _live(
        [*b.nodes, *(helper.make_node("Identity", [x], [name]) for name, x in results.items())], set(results)
    )
    inputs = [_declared(tensor, tensor.name, signature) for tensor in signature.inputs + signature.state]
    outputs = [_declared(tensor, tensor.name, signature) for tensor in signature.outputs]
    outputs += [_declared(tensor, next_name(tensor.name), signature) for tensor in signature.state]
    model = helper.make_model(
        helper.make_graph(nodes, "model", inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="gruserve",
    )
    constants = {name: array for name, array in b.constants.items() if name in needed}
    if sum(array.nbytes for array in constants.values()) > MAX_FILE_BYTES:
        raise Refusal("the weights are past the 2 GiB that an ONNX file holds; make the largest tables smaller")
    write_with_constants(file, model, constants)


def _live(nodes: list[NodeProto], wanted: set[str]) -> tuple[list[NodeProto], set[str]]:
    live = []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            if node.op_type in FUSED and node.output[0] not in wanted:
                node.output[0] = ""
            wanted.update(filter(None, reads(node)))
            live.append(node)
    return live[::-1], wanted


def _declared(tensor: Tensor, name: str, signature: Signature) -> ValueInfoProto:
    """Axes of one name are promised to be equally long, so each length that may differ gets its own."""
    is_whole = tensor in signature.inputs or (signature.streams and tensor.pace is None)
    time = f"time_{tensor.clock}" if tensor.clock else "time"
    names = {"batch": "batch", "time": time if is_whole else f"{name}_time", "any": None}
    shape = [names[axis] if isinstance(axis, str) else axis for axis in tensor.shape]
    return helper.make_tensor_value_info(name, onnx_type(tensor.dtype), shape)
