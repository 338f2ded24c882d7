"""Lists the nodes of a foreign graph that stand for its layers."""

from collections.abc import Iterator

from onnx import GraphProto, NodeProto, TensorProto

from gruserve.bundle import Layer
from gruserve.conversion.onnx.edit import FUSED, all_graphs, all_nodes, attributes, subgraphs
from gruserve.conversion.onnx.unfuse import USUAL_ACTIVATIONS

_LOOPS = ("Loop", "Scan")


def describe_layers(graph: GraphProto, types: dict[str, int]) -> tuple[Layer, ...]:
    """The recurrent nodes, and those that hold a matrix of weights or normalise."""
    matrices = {tensor.name for inner in all_graphs(graph) for tensor in inner.initializer if len(tensor.dims) > 1}

    def walk(inner: GraphProto, in_loop: bool) -> Iterator[Layer]:
        for node in inner.node:
            if node.op_type in FUSED:
                yield Layer(node.name, node.op_type, True, _why_not_cudnn(node, types))
            elif node.op_type in _LOOPS:
                yield Layer(node.name, node.op_type, True, f"it was exported as a {node.op_type}, not as a fused node")
            elif not in_loop and (matrices.intersection(node.input) or node.op_type.endswith("Normalization")):
                yield Layer(node.name or node.output[0], node.op_type)
            for child in subgraphs(node):
                yield from walk(child, in_loop or node.op_type in _LOOPS)

    return tuple(walk(graph, False))


def _why_not_cudnn(node: NodeProto, types: dict[str, int]) -> str | None:
    settings = attributes(node)
    activations = [name.lower() for name in settings.get("activations", [])]
    usual = USUAL_ACTIVATIONS[node.op_type]
    if types.get(node.input[1]) == TensorProto.DOUBLE:
        return "it computes in float64"
    if node.op_type == "GRU" and not settings.get("linear_before_reset"):
        return "it applies the reset gate before the matrix product (linear_before_reset=0)"
    if activations not in (usual, usual * 2, []) or "activation_alpha" in settings or "activation_beta" in settings:
        return f"its activations are {', '.join(activations) or 'given parameters'}"
    if "clip" in settings:
        return "it clips its gates"
    if settings.get("input_forget") or any(node.input[7:]):
        return "it has peepholes or coupled gates"
    return None


def name_nodes_after_layers(graph: GraphProto, layers: tuple[Layer, ...]) -> None:
    recurrent = {layer.name for layer in layers if layer.recurrent}
    taken = {node.name for node in all_nodes(graph)}
    for node in all_nodes(graph):
        if node.name in recurrent:
            node.name += f"/{node.op_type}"
            while node.name in taken:
                node.name += "_"
