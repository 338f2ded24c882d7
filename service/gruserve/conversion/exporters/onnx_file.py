"""Writes a lowered graph as an ONNX file."""

from pathlib import Path

from onnx import ValueInfoProto, helper

from gruserve.bundle import Signature, Tensor, next_name
from gruserve.conversion.graph.lowering import IR_VERSION, OPSET, Lowering
from gruserve.conversion.onnx.edit import FUSED, declare, reads, tidy
from gruserve.conversion.onnx.files import write_with_constants
from gruserve.errors import Refusal

MAX_FILE_BYTES = 2**31 - 2**24


def write_onnx(file: Path, b: Lowering, signature: Signature) -> None:
    inputs = [_declared(tensor, tensor.name, signature) for tensor in signature.inputs + signature.state]
    outputs = [_declared(tensor, tensor.name, signature) for tensor in signature.outputs]
    outputs += [_declared(tensor, next_name(tensor.name), signature) for tensor in signature.state]
    model = helper.make_model(
        helper.make_graph(b.graph.node, "model", inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="gruserve",
    )
    tidy(model.graph)
    needed = {name for node in model.graph.node for name in reads(node)}
    for node in model.graph.node:
        if node.op_type in FUSED and node.output[0] not in needed:
            node.output[0] = ""
    constants = {name: array for name, array in b.constants.items() if name in needed}
    if sum(array.nbytes for array in constants.values()) > MAX_FILE_BYTES:
        raise Refusal("the weights are past the 2 GiB that an ONNX file holds; make the largest tables smaller")
    write_with_constants(file, model, constants)


def _declared(tensor: Tensor, name: str, signature: Signature) -> ValueInfoProto:
    """Axes of one name are promised to be equally long, so each length that may differ gets its own."""
    is_whole = tensor in signature.inputs or (signature.streams and tensor.pace is None)
    time = f"time_{tensor.clock}" if tensor.clock else "time"
    names = {"batch": "batch", "time": time if is_whole else f"{name}_time", "any": None}
    shape = [names[axis] if isinstance(axis, str) else axis for axis in tensor.shape]
    return declare(name, tensor.dtype, shape)
